#pragma once

#include <cstdint>
#include <memory>
#include <variant>

#include "call/overlap.h"
#include "collectives/channel.h"
#include "collectives/direct.h"
#include "collectives/header_only.h"
#include "collectives/one_round.h"
#include "collectives/supervised_call.h"
#include "collectives/two_shot.h"

namespace stretto::detail {

// Takes one call, or each call of a call sequence, through its rounds on a channel.
class Collective final : public SupervisedCall {
 public:
  Collective(Channel& channel, const Call& call)
      : SupervisedCall(channel.members()), channel_(channel), call_(&call) {}
  Collective(Channel& channel, CallSequence& call_sequence)
      : SupervisedCall(channel.members()), channel_(channel), call_sequence_(&call_sequence) {}

  // For a blocking call that holds the queue: goes on from where try_one_round stopped, for as long
  // as a short spin is enough for each round. Returns whether the call is complete.
  bool run_eagerly(Reached reached);

  Progress advance() override;
  void wake_on_change(Sleepers who) override { channel_.wake_on_change(who); }
  // A collective holds up its peers and its queue, so it matters even if nobody here waits for it.
  Progress inspect(Interest /*interest*/) override {
    return SupervisedCall::inspect(Interest::kAwaited);
  }

 private:
  enum class Phase : std::uint8_t {
    kQueued,
    kConnecting,
    kData,
    kClosing,            // Ranks that are read in place wait for their readers.
    kReportingMismatch,  // The counts disagree.
  };

  Awaiting situation() override;

  void start();
  void begin();
  void choose_algorithm();
  void stage_first_round();
  // Handles the round that has arrived and posts the next; true if the call is complete instead.
  bool step();
  bool read_headers();
  void close();

  Channel& channel_;
  CallSequence* call_sequence_ = nullptr;
  const Call* call_ = nullptr;
  std::unique_ptr<Snapshot> snapshot_;
  std::variant<std::monostate, CopyCollective, OneShot, TwoShot, HeaderOnlyCollective> storage_;
  Algorithm* algorithm_ = nullptr;
  Phase phase_ = Phase::kQueued;
  std::size_t round_ = 0;
  std::vector<int> zero_copy_ranks_;
};

}  // namespace stretto::detail
