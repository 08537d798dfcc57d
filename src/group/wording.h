#pragma once

// The words in which the Supervisor reports lost and absent ranks.

#include <map>
#include <optional>
#include <string>

#include "group/awaiting.h"
#include "group/group_state.h"

namespace stretto::detail {

// States by group rank.
using PeerStates = std::map<int, PeerState>;

// "rank 2 died (killed or crashed), so barrier() cannot finish. Rank 2 (pid 7) last called, ...".
// `waited` is how long the call has stood still.
std::string describe_loss(const GroupState& group, const Awaiting& awaiting, const PeerStates& lost,
                          Duration waited);

// The ranks that a call has waited too long for, with what each has replied when asked. A rank that
// was asked over the network and has not replied has no status.
using AbsentRanks = std::map<int, std::optional<PeerStatus>>;

// "1.5 s in barrier() waiting for rank 1. Rank 1 (pid 7) last called, ...".
std::string describe_absence(const GroupState& group, const Awaiting& awaiting,
                             const AbsentRanks& absent, Duration waited);

}  // namespace stretto::detail
