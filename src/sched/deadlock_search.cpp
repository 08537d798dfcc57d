#include "sched/deadlock_search.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "sched/runtime.h"

namespace stretto::detail {
namespace {

// Shorter waits are ordinary, and not worth publishing.
constexpr Duration kSuspiciousAfter = std::chrono::milliseconds(300);
// A long wait is usually for a slow rank, so its polls are rare, and take 2% of a core at most.
// They come every tick while there is news, or while a cycle is being confirmed.
constexpr Duration kPollInterval = std::chrono::milliseconds(150);
// After a poll, the search rests for this many times the CPU time that the poll took.
constexpr int kRestPerWork = 50;
constexpr int kRestPerUrgentWork = 4;
// Time for the others in a cycle to hear of it, before this process raises and perhaps exits.
constexpr Duration kTimeToSpread = std::chrono::milliseconds(150);
// See Submission::fails_last.
constexpr Duration kTimeForOtherCalls = std::chrono::seconds(3);

}  // namespace

DeadlockSearch::DeadlockSearch(Runtime& runtime)
    : runtime_(runtime), detector_(runtime.status()), threads_(runtime) {}

void DeadlockSearch::start_again(Clock::time_point now) {
  quiet_since_ = now;
  is_suspicious_ = has_printed_ = false;
  found_at_.reset();
  threads_.reset();
  detector_.withdraw();
}

void DeadlockSearch::on_tick(Scheduler::View& view, Clock::time_point now) {
  try {
    if (const std::uint64_t moves = runtime_.scheduler().moves();
        std::exchange(moves_, moves) != moves) {
      start_again(now);
    } else if (now - quiet_since_ >= kSuspiciousAfter && now >= next_poll_) {
      poll(view, now);
    }
  } catch (const std::exception&) {
    next_poll_ = now + kPollInterval;  // It is out of memory. The timeout still holds.
  }
}

void DeadlockSearch::poll(Scheduler::View& view, Clock::time_point now) {
  Scheduler& scheduler = runtime_.scheduler();
  const Duration cpu_before = time_on(CLOCK_THREAD_CPUTIME_ID);
  // This comes before the poll, since a thread that has ended or blocked has made all its calls.
  const ThreadState threads =
      is_suspicious_ ? threads_.update(scheduler.waiting_threads()) : threads_.latest();
  auto calls = scheduler.blocked_calls(view);
  if (!calls || scheduler.moves() != moves_) return;
  if (calls->empty()) {
    next_poll_ = now + kPollInterval;
    return start_again(quiet_since_);
  }
  const auto outcome = detector_.poll(std::move(*calls), threads, now - quiet_since_);
  // The threads are examined only while the wait is suspicious, so the result is dropped
  // afterwards.
  if (std::exchange(is_suspicious_, outcome.is_suspicious) && !is_suspicious_) threads_.reset();
  report(outcome, now);

  const bool is_urgent = detector_.is_learning() || (is_suspicious_ && !has_printed_) || found_at_;
  const Duration work = time_on(CLOCK_THREAD_CPUTIME_ID) - cpu_before;
  next_poll_ = now + (is_urgent ? kRestPerUrgentWork * work
                                : std::max<Duration>(kPollInterval, kRestPerWork * work));
}

void DeadlockSearch::report(const DeadlockDetector::Outcome& outcome, Clock::time_point now) {
  const Cycle& cycle = outcome.cycle;
  if (cycle.empty()) return;
  const auto describe = [&] { return cycle.text + runtime_.status().explain(cycle.sites); };
  if (!outcome.is_certain) {
    if (!std::exchange(has_printed_, true)) {
      warn("deadlock, unless another thread makes the awaited call: " + describe());
    }
  } else if (!found_at_) {
    found_at_ = now;
  } else if (now - *found_at_ >= kTimeToSpread) {
    runtime_.scheduler().cancel_deadlocked(Error(ErrorKind::kDeadlock, "deadlock: " + describe()),
                                           now - *found_at_ >= kTimeForOtherCalls);
  }
}

}  // namespace stretto::detail
