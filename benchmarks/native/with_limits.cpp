// What the machine allows two ranks, timed under the name of all-reduce. Variants: "line", one
// exchange of a cache line; "memcpy", a local copy of the message; "bare", a one-shot all-reduce of
// a message that fits a cache line, with no checks.
#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "library.h"

namespace bench {
namespace {

struct alignas(128) Line {
  std::atomic<std::uint64_t> round;
  std::array<float, 8> values;
};

class Limits final : public Library {
 public:
  Limits(Team& team, const std::string& variant)
      : lines_(reinterpret_cast<Line*>(team.scratch())),
        rank_(team.rank()),
        copies_(variant == "memcpy"),
        sums_(variant == "bare") {}

  bool supports(Op op, Type type) const override {
    return op == Op::kAllReduce && type == Type::kFloat32;
  }
  bool gives_results() const override { return sums_; }

  void run(const Args& args) override {
    auto* data = static_cast<float*>(args.in);
    if (copies_) {
      if (std::exchange(count_, args.count) != args.count)
        target_ = allocate(args.count * sizeof(float));
      std::copy_n(data, args.count, static_cast<float*>(target_.get()));
      return;
    }
    const std::size_t count = sums_ ? std::min(args.count, Line().values.size()) : 0;
    ++round_;
    Line& own = lines_[rank_ + round_ % 2 * 2];
    const Line& peer = lines_[1 - rank_ + round_ % 2 * 2];
    for (std::size_t i = 0; i < count; ++i) own.values[i] = data[i];
    own.round.store(round_, std::memory_order_release);
    while (peer.round.load(std::memory_order_acquire) != round_) {
    }
    for (std::size_t i = 0; i < count; ++i) data[i] += peer.values[i];
  }

 private:
  Line* lines_;
  int rank_;
  bool copies_;
  bool sums_;
  std::uint64_t round_ = 0;
  std::size_t count_ = 0;
  std::shared_ptr<void> target_;
};

}  // namespace

std::unique_ptr<Library> make_library(Team& team, const std::string& variant) {
  return std::make_unique<Limits>(team, variant);
}

}  // namespace bench
