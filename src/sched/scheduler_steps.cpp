// How drivers step the scheduler's running tasks.
#include <algorithm>
#include <thread>

#include "base/errors.h"
#include "sched/scheduler.h"

namespace stretto::detail {
namespace {

// Parked tasks may be thousands, so they are inspected only this often.
constexpr int kTicksPerParkedInspection = 4;

}  // namespace

BlockedOn StateMachine::blocked_on() { return {}; }

void Scheduler::refresh(View& view) {
  if (view.version == version_.load()) return;
  const std::scoped_lock lock(mutex_);
  view.tasks = running_;
  view.version = version_.load();
}

// The caller has claimed the task. A finished task stays claimed.
Progress Scheduler::step(Task& task, Sleepers then_wake, StepMode mode) {
  StateMachine& state_machine = *task.state_machine_;
  std::optional<Error> error;
  Progress progress = Progress::kDone;
  try {
    if (task.cancelled_.load()) {
      const std::scoped_lock lock(mutex_);
      error = task.cancel_cause_;
    } else if (mode == StepMode::kInspect) {
      progress = state_machine.inspect(task.interest());
    } else {
      if (mode != StepMode::kStart) state_machine.wake_on_change(then_wake);
      progress = state_machine.advance();
      const bool left_unattended = progress == Progress::kBlocked && then_wake == kProgress;
      if (left_unattended && task.waiters_.load() == 0) state_machine.offer_parking(task);
    }
  } catch (const std::exception&) {
    error = as_error(std::current_exception());
  }
  if (progress == Progress::kBlocked) return progress;
  ++moves_;
  const bool first = task.steps_++ == 0;
  if (progress == Progress::kDone) {
    finish(task, error ? std::optional(state_machine.give_up(*error)) : std::nullopt);
  } else if (first && task.parts_.kind == TaskKind::kTransfer) {
    const std::scoped_lock lock(mutex_);
    release_queue(task);
  }
  return progress;
}

// Returns true if the task moved, or if another thread has claimed it.
bool Scheduler::try_step(View& view, Task& task, Sleepers then_wake, StepMode mode) {
  if (task.claimed_.exchange(true, std::memory_order_acquire)) return true;
  const Progress progress = step(task, then_wake, mode);
  if (progress != Progress::kDone) task.claimed_.store(false, std::memory_order_release);
  if (progress == Progress::kBlocked) return false;
  ++view.moves;
  return true;
}

bool Scheduler::pass(View& view, Sleepers then_wake) {
  refresh(view);
  bool moved = false;
  for (const auto& task : view.tasks) moved |= try_step(view, *task, then_wake);
  return moved;
}

bool Scheduler::inspect(View& view) {
  bool moved = false;
  const bool parked_are_due =
      ++inspections_ % kTicksPerParkedInspection == 0 && parked_tasks_.load() > 0;
  if (failure_.exchange(false) || parked_are_due) {
    for (const auto& task : scan_inactive()) {
      moved |= try_step(view, *task, kNobody, StepMode::kInspect);
    }
  }
  refresh(view);
  for (const auto& task : view.tasks) {
    // A spinning caller holds the claim most of the time, but only for a moment each time.
    for (int attempt = 0; attempt < 1000 && task->claimed_.load() && !task->done(); ++attempt) {
      std::this_thread::yield();
    }
    moved |= try_step(view, *task, kNobody, StepMode::kInspect);
  }
  return moved;
}

std::optional<std::vector<CallAndPeers>> Scheduler::blocked_calls(View& view) {
  const auto has_waiter = [](const auto& task) { return task->waiters_.load() > 0; };
  const auto is_needed = [&](const auto& task) {
    return has_waiter(task) || task->interest() == Interest::kAwaited;
  };
  std::vector<CallAndPeers> calls;
  if (std::ranges::none_of(unfinished(nullptr), is_needed)) return calls;
  if (pass(view, kNobody)) return std::nullopt;
  std::vector<std::shared_ptr<Task>> tasks = scan_inactive();
  tasks.insert(tasks.begin(), view.tasks.begin(), view.tasks.end());
  std::ranges::stable_partition(tasks, has_waiter);
  for (const auto& task : tasks) {
    // A send or receive that nobody wants yet cannot make this process do anything.
    if (task->parts_.kind == TaskKind::kTransfer && task->interest() == Interest::kNone) continue;
    if (task->claimed_.exchange(true, std::memory_order_acquire)) return std::nullopt;
    BlockedOn blocked = task->state_machine_->blocked_on();
    task->claimed_.store(false, std::memory_order_release);
    if (blocked.computing) return std::vector<CallAndPeers>();
    if (blocked.peers) calls.push_back(std::move(*blocked.peers));
  }
  return calls;
}

BlockedOn Scheduler::blocked_on(Task& task) {
  std::shared_ptr<Task> blocker = task.shared_from_this();
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& other : running_) {
      if (task.queued_ && other->holds_queue_ && other->parts_.queue == task.parts_.queue) {
        blocker = other;
      }
    }
    if (blocker->queued_) return {};
  }
  while (blocker->claimed_.exchange(true, std::memory_order_acquire)) {
    if (blocker->done()) return {};
    std::this_thread::yield();
  }
  BlockedOn blocked_on = blocker->state_machine_->blocked_on();
  blocker->claimed_.store(false, std::memory_order_release);
  return blocked_on;
}

void Scheduler::list_waiting_thread(WaitingThread& entry) {
  const std::scoped_lock lock(waiting_mutex_);
  entry.next = std::exchange(waiting_threads_, &entry);
}

void Scheduler::unlist_waiting_thread(const WaitingThread& entry) {
  const std::scoped_lock lock(waiting_mutex_);
  WaitingThread** link = &waiting_threads_;
  while (*link != &entry) link = &(*link)->next;
  *link = entry.next;
}

WaitingThreads Scheduler::waiting_threads() {
  WaitingThreads waiting;
  const std::scoped_lock lock(waiting_mutex_);
  for (const WaitingThread* entry = waiting_threads_; entry != nullptr; entry = entry->next) {
    if (entry->is_unlimited) waiting.without_limit.push_back(entry->thread);
    waiting.any_with_limit |= !entry->is_unlimited;
  }
  return waiting;
}

void Scheduler::end_driving(View& view) {
  if (--drivers_ == 0 && pass(view, kProgress)) kick();
}

void Scheduler::sleep(View& view, const Task& awaited, Duration limit) {
  const std::uint32_t rings = bell_.rings();
  ++sleepers_;
  const bool moved = --drivers_ == 0 && pass(view, kCallers);
  if (!moved && !awaited.done()) bell_.sleep(rings, kCallers, limit);
  --sleepers_;
  ++drivers_;
}

void Scheduler::kick() {
  if (!has_driver()) bell_.ring(kProgress);
}

}  // namespace stretto::detail
