#pragma once

// The words in which lost and absent ranks are reported. The first line of a message says what has
// happened, and the lines after it lead to the program's code.

#include <map>
#include <string>
#include <vector>

#include "group/absence.h"
#include "group/awaiting.h"
#include "group/group_state.h"

namespace stretto::detail {

// States by group rank.
using PeerStates = std::map<int, PeerState>;

// "rank 2 died (killed or crashed), so barrier() cannot finish. Rank 2 (pid 7) last called, ...".
// `waited` is how long the call has stood still. `sites` are those that the Awaiting lacks.
std::string describe_loss(const GroupState& group, const Awaiting& awaiting, const PeerStates& lost,
                          Duration waited, SitesByRank sites = {});

// The whole failure, with that text.
Failure failure_of_loss(const GroupState& group, const Awaiting& awaiting, const PeerStates& lost,
                        Duration waited);

// "1.5 s in barrier() waiting for rank 1. Rank 1 (pid 7) last called, ...".
std::string describe_absence(const GroupState& group, const Awaiting& awaiting,
                             const Absence& absence, Duration waited);

// `group "dp", call 3: barrier(), for ranks 1-2`. The ranks are global.
std::string describe_wait(const std::string& where, const std::string& call,
                          const std::vector<int>& awaited, bool any = false);

}  // namespace stretto::detail
