// Waiting for a task: driving the scheduler, then sleeping, and every tick looking for
// interrupts. The progress thread looks for everything else.
#include <algorithm>
#include <thread>

#include "base/errors.h"
#include "base/stopwatch.h"
#include "sched/runtime.h"
#include "sched/wait_predictor.h"

namespace stretto::detail {
namespace {

class Wait {
 public:
  Wait(Runtime& runtime, Task& task, Duration limit)
      : runtime_(runtime),
        scheduler_(runtime.scheduler()),
        task_(task),
        limit_(limit),
        listing_{pthread_self(), limit == kForever && !Pool::inside()} {
    // A wait with a limit of its own is not subject to the group's as well.
    task.poll();
    if (limit == kForever) Scheduler::add_interest(task, 1);
    scheduler_.begin_driving();
    scheduler_.add_waiter(task, 1);
    scheduler_.list_waiting_thread(listing_);
  }
  ~Wait() {
    scheduler_.unlist_waiting_thread(listing_);
    scheduler_.add_waiter(task_, -1);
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
        SpinPolicy::of_caller(runtime_.oversubscription(), task_.needs_engine_threads());
    const auto start = Clock::now();
    auto next_tick = start + kTick;
    Stopwatch waited(start);
    Backoff backoff;
    backoff.restart(start);
    for (;;) {
      const std::uint64_t own_moves = view_.moves;
      scheduler_.pass(view_, kNobody);
      if (task_.done()) return;
      const auto now = Clock::now();
      const Duration remaining = limit_ - waited.elapsed(now);
      if (remaining <= Duration(0)) return;
      if (now >= next_tick) {
        next_tick = now + kTick;
        check_interrupt();
      }
      // What other threads move does not count, or many waiters would keep each other spinning.
      if (view_.moves != own_moves) {
        backoff.restart(now);
      } else if (!backoff.pause(now, policy)) {
        scheduler_.sleep(view_, task_, std::min<Duration>(next_tick - now, remaining));
      }
    }
  }

  // The hook may wait for the GIL or run a signal handler, and others must drive meanwhile.
  void check_interrupt() {
    scheduler_.end_driving(view_);
    try {
      runtime_.check_interrupt();
    } catch (...) {
      scheduler_.begin_driving();
      throw;
    }
    scheduler_.begin_driving();
  }

  void cancel(const Error& cause) {
    scheduler_.cancel(task_, cause);
    for (; !task_.done(); std::this_thread::yield()) scheduler_.pass(view_, kNobody);
  }

  Runtime& runtime_;
  Scheduler& scheduler_;
  Task& task_;
  Duration limit_;
  Scheduler::WaitingThread listing_;
  Scheduler::View view_;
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
  wait_predictor.note_wait(*this);
  Scheduler& scheduler = runtime_.scheduler();
  if (!done()) Wait(runtime_, *this, limit).run();
  if (!done()) {
    const auto blocked = scheduler.blocked_on(*this).peers;
    throw Error(ErrorKind::kTimeout,
                cat("timed out after ", seconds(limit), " waiting in ",
                    blocked ? blocked->call.text : "a stream", ". The call goes on.",
                    blocked ? describe_sites({{blocked->call.rank, blocked->call.site}}) : ""));
  }
  scheduler.free_deferred();
  if (!error_) return;
  scheduler.mark_reported(*this);
  throw Error(*error_);
}

void Task::park() { runtime_.scheduler().park(*this); }

void Task::unpark() { runtime_.scheduler().unpark(*this); }

bool Task::on_done(std::function<void()> callback, bool keeps_order) {
  runtime_.check_not_forked();
  return runtime_.scheduler().set_callback(*this, std::move(callback), keeps_order);
}

bool Task::observe(std::function<void()> callback) {
  runtime_.check_not_forked();
  return runtime_.scheduler().add_observer(*this, std::move(callback));
}

}  // namespace stretto::detail
