#pragma once

#include <vector>

#include "base/settings.h"
#include "collectives/group_block.h"
#include "sched/communicator.h"

namespace stretto::detail {

struct PeerBlocks {
  Range block;  // This rank's.
  std::vector<Member> members;
};

// Blocks until every rank has this one's block and this one has theirs. `setup` must be complete:
// global_ranks and known have an entry for each rank.
PeerBlocks meet_group(const Setup& setup, const Settings& settings);

// "rank 2 died", "ranks 0-1 exited".
std::string fate_of(const std::vector<int>& global_ranks, ExitState exit_state);

// When to say whom a wait is for.
constexpr Duration warning_time(Duration timeout) {
  return timeout == kForever ? kForever : std::min<Duration>(timeout / 3, std::chrono::minutes(1));
}

}  // namespace stretto::detail
