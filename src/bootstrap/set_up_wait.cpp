#include "bootstrap/set_up_wait.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/text.h"
#include "group/supervisor.h"

namespace stretto::detail {
namespace {

using Poll = std::function<std::vector<int>()>;

Awaiting awaiting_in_set_up(const GroupState& group, std::vector<int> ranks, Site site = {}) {
  return {.participants = Awaiting::Participants::kSetUp,
          .where = where_in_set_up(group),
          .sites = {{group.rank(), site}},
          .ranks = std::move(ranks)};
}

// Polls on the calling thread. Returns false if the ranks are still awaited after `limit`.
bool poll_for_ranks(GroupState& group, Runtime& runtime, Supervisor& supervisor, const Poll& poll,
                    Duration limit) {
  const Site site = site_of_set_up(runtime);
  const auto start = Clock::now();
  auto next_tick = start + kTick;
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
    if (awaited.empty()) return true;
    supervisor.check(awaiting_in_set_up(group, std::move(awaited), site), seen, true);
    if (const auto now = Clock::now(); now >= next_tick) {
      if (now - start >= limit) return false;
      next_tick = now + kTick;
      runtime.check_interrupt();
    }
    std::this_thread::sleep_for(pause);
  }
}

// Nothing wakes its drivers, so it is polled every tick.
class SetUpTask final : public StateMachine {
 public:
  SetUpTask(GroupState& group, Supervisor& supervisor, const Poll& poll, Site site)
      : supervisor_(supervisor), poll_(poll), awaiting_(awaiting_in_set_up(group, {}, site)) {}

  Progress advance() override {
    const std::vector<int> before = std::exchange(awaiting_.ranks, poll_());
    if (awaiting_.ranks.empty()) return Progress::kDone;
    return awaiting_.ranks == before ? Progress::kBlocked : Progress::kMoved;
  }

  Progress inspect(Interest /*interest*/) override {
    const Supervisor::Observation seen = supervisor_.observe();
    const Progress progress = advance();
    if (progress == Progress::kBlocked) supervisor_.check(awaiting_, seen, true);
    return progress;
  }

  BlockedOn blocked_on() override { return supervisor_.blocked_on(awaiting_); }
  Error give_up(const Error& cause) override { return supervisor_.give_up(awaiting_, cause); }

 private:
  Supervisor& supervisor_;
  const Poll& poll_;
  Awaiting awaiting_;
};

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

Site site_of_set_up(Runtime& runtime) {
  const Site site = runtime.hooks().current_site();
  runtime.status().publish_site(site);
  return site;
}

void await_ranks(GroupState& group, Runtime& runtime, const Poll& poll) {
  Supervisor supervisor(group);
  poll_for_ranks(group, runtime, supervisor, poll, kForever);
}

void await_ranks_as_task(GroupState& group, Runtime& runtime, const Poll& poll) {
  // By then the pauses between the polls have grown to a tick.
  constexpr Duration kTimeWithoutTask = 8 * kTick;
  Supervisor supervisor(group);
  if (poll_for_ranks(group, runtime, supervisor, poll, kTimeWithoutTask)) return;
  auto task = std::make_unique<SetUpTask>(group, supervisor, poll, site_of_set_up(runtime));
  runtime.scheduler()
      .submit({.kind = TaskKind::kCollective, .state_machine = std::move(task)})
      ->wait();
}

}  // namespace stretto::detail
