#pragma once

#include <cstdint>
#include <memory>
#include <variant>

#include "collectives/announcement.h"
#include "collectives/channel.h"
#include "collectives/group_operation.h"
#include "collectives/one_hop.h"
#include "collectives/one_round.h"
#include "collectives/overlap.h"
#include "collectives/two_shot.h"

namespace stretto::detail {

// Takes one call, or each call of a job, through its rounds on a channel.
class Collective final : public GroupOperation {
 public:
  Collective(Channel& channel, const Call& call)
      : GroupOperation(channel.members()), channel_(channel), call_(&call) {}
  Collective(Channel& channel, Job& job)
      : GroupOperation(channel.members()), channel_(channel), job_(&job) {}

  // For a blocking call that holds the lane: goes on from where try_one_round stopped, for as long
  // as a short spin is enough for each round. Returns whether the call is complete.
  bool run_eagerly(Reached reached);

  Progress advance() override;
  void wake_on_change(Sleepers who) override { channel_.wake_on_change(who); }
  // A collective holds up its peers and its lane, so it matters even if nobody here waits for it.
  Progress inspect(Interest /*interest*/) override {
    return GroupOperation::inspect(Interest::kAwaited);
  }

 private:
  enum class Phase : std::uint8_t {
    kQueued,
    kConnecting,
    kData,
    kClosing,     // Ranks that are read in place wait for their readers.
    kExplaining,  // The counts disagree.
  };

  Situation situation() override;

  void start();
  void begin();
  void choose_algorithm();
  void stage_first_round();
  // Handles the round that has arrived and posts the next; true if the call is complete instead.
  bool step();
  bool read_headers();
  void close();

  Channel& channel_;
  Job* job_ = nullptr;
  const Call* call_ = nullptr;
  std::unique_ptr<Snapshot> snapshot_;
  std::variant<std::monostate, Move, OneShot, TwoShot, Announcement> storage_;
  Algorithm* algorithm_ = nullptr;
  Phase phase_ = Phase::kQueued;
  std::size_t round_ = 0;
  std::vector<int> read_in_place_;
};

}  // namespace stretto::detail
