#include "bootstrap/set_up_wait.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/text.h"
#include "group/supervisor.h"

namespace stretto::detail {
namespace {

Awaiting awaiting_in_set_up(const GroupState& group, std::vector<int> ranks) {
  return {.participants = Awaiting::Participants::kSetUp,
          .where = where_in_set_up(group),
          .ranks = std::move(ranks)};
}

}  // namespace

std::string where_in_set_up(const GroupState& group) { return group.label() + ", set-up"; }

Error fail_set_up(GroupState& group, ErrorKind kind, int rank_at_fault, std::string_view reason) {
  return group.fail(Failure::of_call(kind, {rank_at_fault}, where_in_set_up(group), reason));
}

Error fail_to_share_memory(GroupState& group, int rank) {
  return fail_set_up(group, ErrorKind::kSystem, rank,
                     cat("cannot share memory with rank ", group.global(rank),
                         ": a host's ranks must run as one user"));
}

void throw_if_a_peer_is_to_blame(GroupState& group) {
  std::this_thread::sleep_for(kTick);  // A dying process closes its sockets before it is seen dead.
  if (auto failure = group.failure_of(group.rank())) throw group.fail(std::move(*failure));
  Supervisor supervisor(group);
  for (;; std::this_thread::sleep_for(kTick)) {
    const Supervisor::Observation seen = supervisor.observe();
    // It returns with a rank gone only while that rank's exit status is not yet known.
    supervisor.check(awaiting_in_set_up(group, {}), seen, false);
    if (seen.gone.empty()) return;
  }
}

void await_ranks(GroupState& group, Runtime& runtime,
                 const std::function<std::vector<int>()>& poll) {
  Supervisor supervisor(group);
  auto next_tick = Clock::now() + kTick;
  for (Duration pause = std::chrono::microseconds(20);; pause = std::min(pause * 5 / 4, kTick)) {
    const Supervisor::Observation seen = supervisor.observe();
    std::vector<int> awaited;
    try {
      awaited = poll();
    } catch (const Error&) {
      throw;
    } catch (...) {
      throw_if_a_peer_is_to_blame(group);
      throw;
    }
    if (awaited.empty()) return;
    supervisor.check(awaiting_in_set_up(group, std::move(awaited)), seen, true);
    if (Clock::now() >= next_tick) {
      next_tick = Clock::now() + kTick;
      runtime.check_interrupt();
    }
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace stretto::detail
