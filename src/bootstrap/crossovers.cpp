#include "bootstrap/crossovers.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "base/clock.h"
#include "bootstrap/set_up_wait.h"
#include "coll/shm/collective.h"

namespace stretto::detail {
namespace {

constexpr int kTrials = 4;          // The first one also faults pages in.
constexpr std::size_t kAlways = 0;  // A threshold that every size reaches.
// Staging is kept unless the other way is clearly faster.
constexpr double kMargin = 1.05;

// Times only its own steps. The time spent waiting for peers is left out, because it mostly shows
// what else the host is doing while a job starts.
class TimedCollective final : public Collective {
 public:
  using Collective::Collective;

  Progress advance() override {
    const Clock::time_point start = Clock::now();
    const Progress progress = Collective::advance();
    if (progress != Progress::kBlocked) busy_ += Clock::now() - start;
    return progress;
  }
  Duration busy() const { return busy_; }

 private:
  Duration busy_{};
};

class Measurement {
 public:
  explicit Measurement(ShmTransport& transport)
      : runtime_(transport.runtime()),
        channel_(transport.channel_of(nullptr)),
        tuning_(transport.tuning_in_set_up()),
        site_(site_of_set_up(runtime_)),
        // An L2 of more than 2 MiB is shared by several cores.
        l2_(std::min(tuning_.l2, 2 * kMiB)),
        input_(std::make_unique_for_overwrite<std::byte[]>(4 * l2_)),
        output_(std::make_unique_for_overwrite<std::byte[]>(4 * l2_)) {}

  Crossovers run(bool tries_cross_memory) {
    channel_.serves_whole_calls = false;
    const Crossovers found = {
        .are_measured = true,
        .zero_copy = channel_.size() == 2 ? zero_copy_crossover() : 0,
        .cross_memory = tries_cross_memory ? cross_memory_crossover() : Crossovers::kNever};
    channel_.serves_whole_calls = true;
    return found;
  }

 private:
  // One way of running an all-to-all.
  struct Way {
    std::byte* input;
    std::size_t cross_memory = Crossovers::kNever;  // As in Tuning.
  };

  // After a zero-copy read, the owner has to take its cache lines back from the reader. Two ranks
  // that swap their staging buffers never do, which can win for as long as the data is cached.
  std::size_t zero_copy_crossover() {
    Arena& arena = runtime_.endpoint().arena();
    const Range range = arena.allocate(4 * l2_, 4 * l2_);
    const std::size_t bytes = crossover_of({arena.mapping()->at(range.offset)});
    arena.release(range);  // After a failure a peer may still be reading it, so then it stays.
    return bytes == l2_ / 4 ? 0 : std::min(bytes, tuning_.uncached) / 2;
  }

  std::size_t cross_memory_crossover() {
    const std::size_t bytes = crossover_of({.input = input_.get(), .cross_memory = kAlways});
    return channel_.cross_memory_has_failed ? Crossovers::kNever : bytes;
  }

  // Tries three sizes, from the largest down, and returns the last before staging wins. That is
  // kNever if staging wins at once.
  std::size_t crossover_of(Way way) {
    std::size_t crossover = Crossovers::kNever;
    for (std::size_t bytes = 4 * l2_; bytes >= l2_ / 4 && beats_staging(way, bytes); bytes /= 4) {
      crossover = bytes;
    }
    return crossover;
  }

  // All ranks get the same answer. Noise only ever adds time, so each rank's best trial counts.
  bool beats_staging(Way other, std::size_t bytes) {
    const std::array ways = {Way{input_.get()}, other};
    std::array<std::int64_t, 2> best = {kForever.count(), kForever.count()};
    for (int trial = 0; trial < kTrials; ++trial) {
      for (std::size_t way = 0; way < ways.size(); ++way) {
        best.at(way) = std::min(best.at(way), time_all_to_all(ways.at(way), bytes).count());
      }
    }
    const BufferList list = BufferList::single(best.data(), best.size());
    run_call(Call({Op::kAllReduce, DType::kInt64}, list, list));
    return static_cast<double>(best[1]) * kMargin < static_cast<double>(best[0]);
  }

  // The time includes writing the input, as a program does before each call.
  Duration time_all_to_all(Way way, std::size_t bytes) {
    const Clock::time_point start = Clock::now();
    std::fill_n(way.input, bytes, std::byte{1});
    const Duration writing = Clock::now() - start;
    const std::size_t segment = round_down(bytes / channel_.size(), kCacheLineBytes);
    tuning_.cross_memory = way.cross_memory;
    return writing +
           run_call(Call({.op = Op::kAllToAll}, BufferList::strided(way.input, segment, segment),
                         BufferList::strided(output_.get(), segment, segment)));
  }

  Duration run_call(const Call& call) {
    call.site = site_;
    SingleCall calls(call, channel_.size(), nullptr);
    TimedCollective collective(channel_, calls);
    // Nobody else can use the channel yet, so the call needs no place in the channel's queue.
    const auto queue = std::make_shared<TaskQueue>();
    queue->try_enter();
    runtime_.scheduler().adopt(collective, queue, nullptr, /*needs_engine_threads=*/false)->wait();
    return collective.busy();
  }

  // The program may still want to fork, so its team of threads must not be started.
  ParallelKernels::SingleThreaded single_threaded_;
  Runtime& runtime_;
  Channel& channel_;
  Tuning& tuning_;
  Site site_;
  std::size_t l2_;
  std::unique_ptr<std::byte[]> input_;
  std::unique_ptr<std::byte[]> output_;
};

}  // namespace

void find_crossovers(ShmTransport& transport, std::span<const RankResources> ranks) {
  if (ranks.size() == 1) return;
  const bool allows_cross_memory = std::ranges::all_of(ranks, &RankResources::allows_cross_memory);
  // One rank's earlier measurement serves all. If that could not try cross-memory attach, this
  // group does without it too.
  Crossovers found;
  for (RankResources rank : ranks) {
    if (!found.are_measured) found = rank.crossovers.of_group(ranks.size());
  }
  if (!found.are_measured) found = Measurement(transport).run(allows_cross_memory);
  transport.runtime().keep_crossovers(ranks.size(), found);
  if (!allows_cross_memory) found.cross_memory = Crossovers::kNever;
  transport.tuning_in_set_up().apply(found, ranks.size());
}

}  // namespace stretto::detail
