#pragma once

#include "collectives/collective.h"
#include "hosts/call_summary.h"
#include "hosts/multi_host_call.h"

namespace stretto::detail {

// Takes each call of a call sequence through its opening, and then through the algorithm for its
// operation.
class HierarchicalCollective final : public MultiHostCall {
 public:
  HierarchicalCollective(MultiHostGroup& group, MultiHostGroup::Line& line,
                         CallSequence& call_sequence)
      : MultiHostCall(group), own_line_(line), call_sequence_(call_sequence) {
    line_ = &line;
  }

  void wake_on_change(Sleepers who) override;
  Progress inspect(Interest /*interest*/) override {
    return MultiHostCall::inspect(Interest::kAwaited);
  }
  BlockedOn blocked_on() override;

  // For the algorithms.
  const Call& call() const { return *call_; }
  std::size_t bytes(std::size_t count) const { return count * size_of(call_->signature.dtype); }
  const Tuning& tuning() const { return group.members.tuning(); }
  bool is_on_named_stream() const { return line_->named; }
  // Each phase has step numbers of its own.
  enum class Phase : std::uint8_t {
    kHandshake,
    kReportingMismatch,
    kToOwner,
    kFromOwner,
    kBundle,
    kDirect
  };
  MatchKey key(Phase phase, std::size_t step) const {
    return {0, line_->key, line_->parts, step << 8 | static_cast<std::uint8_t>(phase)};
  }
  CallSummarizer summarizer() const {
    return {*call_, group.rank, group.size, tuning().summary, group.loose_dtypes};
  }
  // A large call sends its first chunks unchecked, which saves a round trip. It must await this
  // before it receives, makes a local call or writes its output. Only the first time does anything.
  Coroutine ensure_checked();
  // A collective of this host's ranks, who must all make it.
  Suspend on_host(const Call& call);
  [[noreturn]] void fail_with_mismatch(const std::string& text);

 private:
  Coroutine run() override;
  std::string where() const override;
  std::vector<int> missing() const override;

  MultiHostGroup::Line& own_line_;
  CallSequence& call_sequence_;
  bool started_ = false;
  bool checked_ = false;
  bool finished_ = false;  // By the opening.
  std::optional<Snapshot> snapshot_;
  std::optional<SingleCall> local_call_sequence_;
  std::optional<Collective> local_;
};

// opening.cpp: makes sure that all ranks made the same call. A small one is `finished` by it too.
Coroutine handshake(HierarchicalCollective& collective, bool& finished);
// relay.cpp: all_reduce, reduce, reduce_scatter, broadcast and all_gather.
Coroutine chunked_pipeline(HierarchicalCollective& collective);
// deal.cpp: all_to_all, scatter and gather.
Coroutine all_to_all(HierarchicalCollective& collective);

}  // namespace stretto::detail
