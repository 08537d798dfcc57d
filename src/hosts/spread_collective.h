#pragma once

#include "collectives/collective.h"
#include "hosts/digest.h"
#include "hosts/spread_operation.h"

namespace stretto::detail {

// Takes each call of a job through its opening, and then through the algorithm for its operation.
class SpreadCollective final : public SpreadOperation {
 public:
  SpreadCollective(Spread& group, Spread::Line& line, Job& job)
      : SpreadOperation(group), own_line_(line), job_(job) {
    line_ = &line;
  }

  void wake_on_change(Sleepers who) override;
  Progress inspect(Interest /*interest*/) override {
    return SpreadOperation::inspect(Interest::kAwaited);
  }
  Stall stall() override;

  // For the algorithms.
  const Call& call() const { return *call_; }
  std::size_t bytes(std::size_t count) const { return count * size_of(call_->signature.dtype); }
  const Tuning& tuning() const { return group.members.tuning(); }
  bool is_on_named_stream() const { return line_->named; }
  // Each phase has step numbers of its own.
  enum class Phase : std::uint8_t { kOpening, kExplaining, kToOwner, kFromOwner, kBundle, kDirect };
  Topic topic(Phase phase, std::size_t step) const {
    return {0, line_->key, line_->parts, step << 8 | static_cast<std::uint8_t>(phase)};
  }
  Digester digester() const {
    return {*call_, group.rank, group.size, tuning().digest, group.loose_dtypes};
  }
  // A large call sends its first chunks unchecked, which saves a round trip. It must await this
  // before it receives, makes a local call or writes its output. Only the first time does anything.
  Routine open();
  // A collective of this host's ranks, who must all make it.
  Pause locally(const Call& call);
  [[noreturn]] void fail_with_mismatch(const std::string& text);

 private:
  Routine run() override;
  std::string where() const override;
  std::vector<int> missing() const override;

  Spread::Line& own_line_;
  Job& job_;
  bool started_ = false;
  bool opened_ = false;
  bool finished_ = false;  // By the opening.
  std::optional<Snapshot> snapshot_;
  std::optional<SingleJob> local_job_;
  std::optional<Collective> local_;
};

// opening.cpp: makes sure that all ranks made the same call. A small one is `finished` by it too.
Routine open_call(SpreadCollective& collective, bool& finished);
// relay.cpp: all_reduce, reduce, reduce_scatter, broadcast and all_gather.
Routine relay(SpreadCollective& collective);
// deal.cpp: all_to_all, scatter and gather.
Routine deal(SpreadCollective& collective);

}  // namespace stretto::detail
