#include "sched/progress.h"

#include "kernels/parallel.h"
#include "sched/deadlock_search.h"
#include "sched/runtime.h"

namespace stretto::detail {
namespace {

// The thread keeps ticking this long after the last task, so that a steady run of tasks need not
// wake it.
constexpr Duration kLinger = std::chrono::seconds(1);

}  // namespace

ProgressThread::ProgressThread(Runtime& runtime)
    : runtime_(runtime), thread_(start_thread("stretto-move", [this] { run(); })) {}

ProgressThread::~ProgressThread() {
  stopping_.store(true);
  runtime_.doorbell().ring(kProgress);
  thread_.join();
}

void ProgressThread::run() {
  const ParallelKernels::SingleThreaded single_threaded;
  Scheduler& scheduler = runtime_.scheduler();
  Doorbell& bell = runtime_.doorbell();
  Scheduler::View view;
  DeadlockSearch deadlocks(runtime_);
  Backoff backoff;
  auto next_tick = Clock::now();
  auto next_rest = next_tick + kLinger;
  for (;;) {
    const std::uint32_t rings = bell.rings();
    if (stopping_.load()) return;
    const auto now = Clock::now();
    const std::uint64_t own_moves = view.moves;
    bool moved = false;
    if (scheduler.take_urgency() || now >= next_tick) {
      next_tick = now + kTick;
      if (runtime_.hooks().has_undelivered_interrupt()) {
        scheduler.cancel_awaited(Error(ErrorKind::kAborted, "it was interrupted"));
      }
      scheduler.pool().grow_if_stuck();
      moved = scheduler.inspect(view);
      deadlocks.on_tick(view, now);
    }
    if (!scheduler.has_driver()) {
      moved |= scheduler.pass(view, kNobody);
      const auto policy = SpinPolicy::of_progress(runtime_.oversubscription());
      if (!moved && !view.tasks.empty() && backoff.pause(now, policy)) continue;
      moved = moved || scheduler.pass(view, kProgress);
    }
    if (moved) {
      // If another thread has claimed a task, that one may be waiting for this core.
      if (view.moves == own_moves) sched_yield();
      backoff.restart(Clock::now());
      continue;
    }
    Duration limit = next_tick - now;
    if (now >= next_rest) {
      next_rest = now + kLinger;
      if (scheduler.try_go_dormant()) limit = kForever;
    }
    bell.sleep(rings, kProgress, limit);
  }
}

}  // namespace stretto::detail
