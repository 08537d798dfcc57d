#pragma once

// How the steps of a group's set-up wait and fail.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "group/group_state.h"
#include "sched/runtime.h"

namespace stretto::detail {

// Calls `poll` at growing intervals until it returns no ranks. Those that it returns are awaited
// under a Supervisor, so a lost rank, a peer's failure, the timeout and Ctrl-C all end the wait.
void await_ranks(GroupState& group, Runtime& runtime,
                 const std::function<std::vector<int>()>& poll);
// The same for a `poll` that any thread may call, and that looks only at shared memory, as the
// group's monitors must too. A long wait becomes a task, so it is found if it is part of a
// deadlock.
void await_ranks_as_task(GroupState& group, Runtime& runtime,
                         const std::function<std::vector<int>()>& poll);

// The calling thread's site, made known to the peers.
Site site_of_set_up(Runtime& runtime);

// For when the store or the network engine has thrown. Another rank's death or failure may be the
// cause, and is then the better explanation: this throws it, or else returns.
void throw_if_a_peer_is_to_blame(GroupState& group);

// `group "dp", set-up`.
std::string where_in_set_up(const GroupState& group);

// Fails the set-up on all ranks.
Error fail_set_up(GroupState& group, ErrorKind kind, int rank_at_fault, std::string_view reason);
Error fail_to_share_memory(GroupState& group, int rank);

}  // namespace stretto::detail
