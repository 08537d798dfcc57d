// One rank of one contender: PROGRAM FOLDER RANKS VARIANT OPERATION:DTYPE:BYTES...
// Rank 0 prints a line of JSON for each case that the contender supports.
#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdio>
#include <exception>
#include <sstream>
#include <string_view>
#include <vector>

#include "library.h"
#include "placement.h"

namespace bench {
namespace {

constexpr std::array<std::string_view, 6> kOps = {"all_reduce", "all_gather", "reduce_scatter",
                                                  "all_to_all", "broadcast",  "send_recv"};
constexpr std::array<std::string_view, 3> kTypes = {"float32", "bfloat16", "float16"};
constexpr int kSamples = 5;
constexpr double kSampleSeconds = 0.004;

// A case's size is that of a rank's larger buffer.
class Case {
 public:
  Case(Team& team, Library& library, Op op, Type type, std::size_t bytes)
      : team_(team), library_(library), element_bytes_(type == Type::kFloat32 ? 4 : 2) {
    const bool divided = op == Op::kAllGather || op == Op::kReduceScatter || op == Op::kAllToAll;
    const std::size_t parts = divided ? team.size() : 1;
    const std::size_t count = std::max<std::size_t>(bytes / element_bytes_ / parts, 1);
    in_count_ = op == Op::kAllGather ? count : count * parts;
    out_count_ = op == Op::kReduceScatter ? count : count * parts;
    in_ = library.allocate(in_count_ * element_bytes_);
    out_ = divided ? library.allocate(out_count_ * element_bytes_) : in_;
    args_ = {.op = op, .type = type, .in = in_.get(), .out = out_.get(), .count = count};
  }

  // The slowest rank's time for a call, less that of rewriting its input: the median of samples.
  double seconds() {
    loop(2, true);
    int repeats = 2;
    while (loop(repeats, true) * repeats < kSampleSeconds) repeats *= 2;
    const int samples = repeats == 2 ? 3 : kSamples;
    std::vector<double> with_calls;
    std::vector<double> without;
    for (int sample = 0; sample < samples; ++sample) {
      with_calls.push_back(loop(repeats, true));
      without.push_back(loop(repeats, false));
    }
    std::ranges::sort(with_calls);
    std::ranges::sort(without);
    return with_calls[samples / 2] - without[samples / 2];
  }

  bool verify() {
    for (std::size_t i = 0; i < in_count_; ++i) set(args_.in, i, input(team_.rank(), i));
    args_.root = first_root();
    library_.run(args_);
    bool right = true;
    for (std::size_t i = 0; i < out_count_; ++i) right &= holds(args_.out, i, expected(i));
    return team_.max(right ? 0 : 1) == 0;
  }

 private:
  // The root rotates, so a broadcast cannot run ahead, and sends make a ping-pong.
  int first_root() const { return args_.op == Op::kSendRecv ? team_.rank() & ~1 : 0; }
  int next_root(int root) const {
    if (args_.op == Op::kSendRecv) return root ^ 1;
    return root + 1 == team_.size() ? 0 : root + 1;
  }

  void rewrite() {
    std::fill_n(static_cast<std::uint16_t*>(args_.in), in_count_ * element_bytes_ / 2, 0x3f80);
    asm volatile("" ::: "memory");
  }

  // A rank rewrites what it is about to give, as a model does. Where ranks give in turns, each
  // turn's rewriting holds all of them up.
  double loop(int repeats, bool with_calls) {
    const bool in_turns = args_.op == Op::kSendRecv || args_.op == Op::kBroadcast;
    team_.barrier();
    const auto start = std::chrono::steady_clock::now();
    args_.root = first_root();
    for (int turn = 0; turn < repeats; ++turn) {
      if (!with_calls || !in_turns || args_.root == team_.rank()) rewrite();
      if (with_calls) library_.run(args_);
      args_.root = next_root(args_.root);
    }
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    return team_.max(spent.count()) / repeats;
  }

  // Small integers, whose sums are exact in 16 bits.
  static float input(std::size_t rank, std::size_t i) {
    return static_cast<float>(((i * 2654435761U + rank * 40503U) >> 13) & 3);
  }

  float expected(std::size_t i) const {
    const std::size_t count = args_.count;
    const std::size_t own = team_.rank() * count;
    if (args_.op == Op::kBroadcast) return input(0, i);
    if (args_.op == Op::kSendRecv) return input(team_.rank() & ~1, i);
    if (args_.op == Op::kAllGather) return input(i / count, i % count);
    if (args_.op == Op::kAllToAll) return input(i / count, own + i % count);
    float sum = 0;
    for (int rank = 0; rank < team_.size(); ++rank) {
      sum += input(rank, args_.op == Op::kAllReduce ? i : own + i);
    }
    return sum;
  }

  void set(void* data, std::size_t i, float value) const {
    if (args_.type == Type::kFloat32) {
      static_cast<float*>(data)[i] = value;
    } else {
      static_cast<std::uint16_t*>(data)[i] = half_bits(value);
    }
  }

  // For zero and small positive integers only.
  std::uint16_t half_bits(float value) const {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    if (args_.type == Type::kBFloat16 || bits == 0) return bits >> 16;
    return (bits - (112U << 23)) >> 13;  // The exponents' biases differ by 112.
  }

  bool holds(const void* data, std::size_t i, float value) const {
    if (args_.type == Type::kFloat32) return static_cast<const float*>(data)[i] == value;
    return static_cast<const std::uint16_t*>(data)[i] == half_bits(value);
  }

  Team& team_;
  Library& library_;
  std::size_t element_bytes_;
  std::size_t in_count_ = 0;
  std::size_t out_count_ = 0;
  std::shared_ptr<void> in_;
  std::shared_ptr<void> out_;
  Args args_;
};

void list_placements(Team& team, Placement& placement) {
  for (int sample = 0; sample < 5000; ++sample, Placement::nap()) {
    const double line = placement.line_microseconds();
    if (team.rank() == 0) std::printf("{\"case\": \"placements\", \"microseconds\": %.4f}\n", line);
  }
}

void run_case(Team& team, Placement& placement, Library& library, const std::string& name) {
  if (name == "placements") return list_placements(team, placement);
  std::istringstream words(name);
  std::string op_name;
  std::string type_name;
  std::size_t bytes = 0;
  std::getline(std::getline(words, op_name, ':'), type_name, ':') >> bytes;
  const auto index = std::ranges::find(kOps, op_name) - kOps.begin();
  const auto type_index = std::ranges::find(kTypes, type_name) - kTypes.begin();
  if (!words || index == std::ssize(kOps) || type_index == std::ssize(kTypes)) {
    throw std::runtime_error("unknown case " + name);
  }
  const auto op = static_cast<Op>(index);
  const auto type = static_cast<Type>(type_index);
  if (!library.supports(op, type)) return;

  Case measured(team, library, op, type, bytes);
  double seconds = 0;
  do {
    if (!placement.await())
      throw std::runtime_error("the cores did not come to the wanted placement");
    seconds = measured.seconds();
  } while (!placement.is_wanted());
  const bool right = !library.gives_results() || measured.verify();
  if (team.rank() != 0) return;
  std::printf(R"({"case": "%s", "microseconds": %.4f, "right": %s})"
              "\n",
              name.c_str(), seconds * 1e6, right ? "true" : "false");
  std::fflush(stdout);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  bench::Team team(words.at(1), std::stoi(words.at(2)));
  const auto library = bench::make_library(team, words.at(3));
  bench::Placement placement(team);
  for (int i = 4; i < argc; ++i) bench::run_case(team, placement, *library, words[i]);
  team.barrier();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
