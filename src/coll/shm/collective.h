#pragma once

#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "call/overlap.h"
#include "coll/shm/cross_memory.h"
#include "coll/shm/direct.h"
#include "coll/shm/one_round.h"
#include "coll/shm/two_shot.h"
#include "group/supervised_call.h"
#include "transport/shm/channel.h"

namespace stretto::detail {

// The state machine of a collective on one host. It takes one call, or each call of a sequence,
// through its rounds on a channel.
class Collective : public SupervisedCall {
 public:
  Collective(Channel& channel, const Call& call)
      : SupervisedCall(channel.group(), channel.transport().runtime().status()),
        channel_(channel),
        call_(&call) {}
  Collective(Channel& channel, CallSequence& calls)
      : SupervisedCall(channel.group(), channel.transport().runtime().status()),
        channel_(channel),
        calls_(&calls) {}

  // For a blocking call that holds the queue: goes on from where try_one_round stopped, for as long
  // as a short spin is enough for each round. Returns whether the call is complete.
  bool run_eagerly(Reached reached);

  Progress advance() override;
  bool spin_if_small() override;
  void wake_on_change(Sleepers who) override { channel_.wake_on_change(who); }
  // A collective holds up its peers and its queue, so it matters even if nobody here waits for it.
  Progress inspect(Interest /*interest*/) override {
    return SupervisedCall::inspect(Interest::kAwaited);
  }

  Awaiting awaiting() override;

 private:
  enum class Phase : std::uint8_t {
    kQueued,
    kConnecting,
    kData,
    kClosing,            // Ranks whose buffers are read zero-copy wait for their readers.
    kSourceLost,         // Such a rank has given up, so the call can never finish.
    kReportingMismatch,  // The counts disagree, and one more round shows them to all ranks.
  };

  void start();
  void take_next_call();
  Progress begin_or_finish();
  void begin();
  void choose_algorithm();
  void stage_first_round();
  template <class Other>
  void restart_with();
  // Handles the round that has arrived and posts the next; true if the call is complete instead.
  bool step();
  bool read_headers();
  void check_signatures() const;
  void stage_counts();
  [[noreturn]] void report_counts() const;
  bool zero_copy_sources_are_intact();

  Channel& channel_;
  CallSequence* calls_ = nullptr;
  const Call* call_ = nullptr;
  std::unique_ptr<Snapshot> snapshot_;
  std::variant<std::monostate, CopyCollective, CrossMemoryCopy, OneShot, TwoShot> storage_;
  Algorithm* algorithm_ = nullptr;
  Phase phase_ = Phase::kQueued;
  std::size_t round_ = 0;
  std::vector<int> zero_copy_ranks_;  // In kSourceLost, only those that have given up.
};

}  // namespace stretto::detail
