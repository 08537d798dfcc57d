// Waiting for a task: helping the scheduler, then sleeping, and every tick looking for deadlocks
// and interrupts. The progress thread looks for everything else.
#include <algorithm>
#include <thread>

#include "base/errors.h"
#include "sched/deadlock.h"
#include "sched/runtime.h"

namespace stretto::detail {
namespace {

// Shorter waits are ordinary, and not worth publishing.
constexpr Duration kSuspiciousAfter = std::chrono::milliseconds(300);
// Reading many peers' status pages is costly, so polls are also spaced to take 2% of a core at
// most.
constexpr Duration kPollInterval = std::chrono::milliseconds(100);
constexpr int kRestPerWork = 50;

class Wait {
 public:
  Wait(Runtime& runtime, Task& task, Duration limit)
      : runtime_(runtime), scheduler_(runtime.scheduler()), task_(task), limit_(limit) {
    // A wait with a limit of its own is not subject to the group's as well.
    task.poll();
    if (limit == kForever) Scheduler::add_interest(task, 1);
    scheduler_.begin_driving();
  }
  ~Wait() {
    if (limit_ == kForever) Scheduler::add_interest(task_, -1);
    scheduler_.end_driving(view_);
  }
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;

  // The task is done afterwards, even if this throws, unless the limit has passed.
  void run() {
    try {
      loop();
    } catch (...) {
      cancel(Error(ErrorKind::kAborted, "it was interrupted"));
      scheduler_.mark_reported(task_);
      throw;
    }
  }

 private:
  void loop() {
    const SpinPolicy policy =
        SpinPolicy::of_caller(runtime_.oversubscription(), task_.spans_hosts());
    const auto start = Clock::now();
    auto next_tick = start + kTick;
    Backoff backoff;
    backoff.restart(start);
    quiet_since_ = start;
    for (;;) {
      const bool moved = scheduler_.pass(view_, kNobody);
      if (task_.done()) return;
      const auto now = Clock::now();
      if (now - start >= limit_) return;
      if (now >= next_tick) {
        next_tick = now + kTick;
        runtime_.hooks().check_interrupt();
        look_for_cycle(now);
      }
      if (moved) {
        backoff.restart(now);
      } else if (!backoff.pause(now, policy)) {
        scheduler_.sleep(view_, task_, std::min(next_tick, start + limit_) - now);
        if (const auto cycle = detector_.deadlock_report_of_peers()) end_deadlock(*cycle);
      }
    }
  }

  void look_for_cycle(Clock::time_point now) {
    if (now - quiet_since_ < kSuspiciousAfter || now < next_poll_) return;
    next_poll_ = now + kPollInterval;
    // Asked first: a thread that is found to have ended has made all its calls.
    const bool alone = limit_ == kForever && !Pool::inside() && scheduler_.pool().idle() &&
                       runtime_.hooks().single_threaded();
    const auto blocked = scheduler_.survey(view_);
    if (const std::uint64_t moves = scheduler_.moves(); std::exchange(moves_, moves) != moves) {
      quiet_since_ = now;
      detector_.withdraw();
    } else if (blocked && !task_.done()) {
      const Duration before = time_on(CLOCK_THREAD_CPUTIME_ID);
      if (const auto cycle = detector_.poll(*blocked, alone)) end_deadlock(*cycle);
      next_poll_ =
          std::max(next_poll_, now + kRestPerWork * (time_on(CLOCK_THREAD_CPUTIME_ID) - before));
    }
  }

  void end_deadlock(const std::string& cycle) {
    cancel(Error(ErrorKind::kDeadlock, cat("deadlock: ", cycle)));
  }

  void cancel(const Error& cause) {
    scheduler_.cancel(task_, cause);
    for (; !task_.done(); std::this_thread::yield()) scheduler_.pass(view_, kNobody);
  }

  Runtime& runtime_;
  Scheduler& scheduler_;
  Task& task_;
  Duration limit_;
  Scheduler::View view_;
  DeadlockDetector detector_{runtime_};
  std::uint64_t moves_ = scheduler_.moves();
  Clock::time_point quiet_since_;
  Clock::time_point next_poll_;
};

}  // namespace

void Task::note_wait() {
  runtime_.check_not_forked();
  if (entry_.load(std::memory_order_relaxed) == 0) return;
  if (const std::uint64_t entry = entry_.exchange(0))
    runtime_.record().add(record::Kind::kWait, entry);
}

void Task::wait(Duration limit) {
  note_wait();
  Scheduler& scheduler = runtime_.scheduler();
  if (!done()) Wait(runtime_, *this, limit).run();
  if (!done()) {
    const BlockedOn blocked_on = scheduler.blocked_on(*this);
    throw Error(
        ErrorKind::kTimeout,
        cat("timed out after ", seconds(limit), " waiting in ",
            blocked_on.awaited.empty() ? "a stream" : describe(blocked_on), ". The call goes on."));
  }
  scheduler.free_deferred();
  if (!error_) return;
  scheduler.mark_reported(*this);
  throw Error(*error_);
}

bool Task::on_done(std::function<void()> callback, bool keeps_place) {
  runtime_.check_not_forked();
  return runtime_.scheduler().set_callback(*this, std::move(callback), keeps_place);
}

}  // namespace stretto::detail
