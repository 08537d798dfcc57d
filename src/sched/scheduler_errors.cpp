// How the scheduler cancels tasks, and passes a task's error on to those behind it in its queue.
#include <algorithm>
#include <limits>
#include <utility>

#include "sched/scheduler.h"

namespace stretto::detail {
namespace {

constexpr std::uint64_t kUnreported = std::numeric_limits<std::uint64_t>::max();

}  // namespace

void Scheduler::set_taint(TaskQueue& queue, bool tainted) {
  if (std::exchange(queue.tainted_, tainted) != tainted) queue.slow_path_count_ += tainted ? 1 : -1;
}

void Scheduler::inherit_error(Task& task) {
  TaskQueue& queue = *task.parts_.queue;
  if (!queue.error_) return;
  if (task.index_ >= queue.reported_at_) {
    queue.error_.reset();
    set_taint(queue, false);
  } else if (task.parts_.kind == TaskKind::kLocal ||
             (queue.tainted_ && task.parts_.kind != TaskKind::kCallbackTurn)) {
    task.cancel_cause_ = queue.error_;
    task.cancelled_.store(true);
  }
}

void Scheduler::pass_on_error(Task& task) {
  if (!task.error_ || !task.parts_.queue || task.parts_.kind == TaskKind::kTransfer) return;
  TaskQueue& queue = *task.parts_.queue;
  if (!queue.error_) {
    queue.error_ = task.error_;
    queue.reported_at_ = kUnreported;
  }
  if (task.parts_.kind == TaskKind::kLocal) set_taint(queue, true);
}

void Scheduler::mark_reported(Task& task) {
  const std::scoped_lock lock(mutex_);
  // The queue is moved out, so this happens only once for each task. Otherwise waiting again could
  // hide a later error.
  if (const std::shared_ptr<TaskQueue> queue = std::move(task.parts_.queue)) {
    queue->reported_at_ = std::min(queue->reported_at_, queue->issued_);
  }
}

void Scheduler::mark_cancelled(Task& task, const Error& cause) {
  if (task.done()) return;
  if (!task.cancelled_.load()) task.cancel_cause_ = cause;
  task.cancelled_.store(true);
  reactivate(task);
  if (!std::exchange(task.queued_, false)) return;
  TaskQueue& queue = *task.parts_.queue;
  queue.waiting_.erase(std::find(queue.waiting_.begin(), queue.waiting_.end(), *task.position_));
  // It keeps its share of slow_path_count_, and holds the queue back until it has ended.
  ++queue.cancellations_;
  task.was_cancelled_in_queue_ = true;
  activate(*task.position_);
}

void Scheduler::cancel(Task& task, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  mark_cancelled(task, cause);
}

void Scheduler::cancel_awaited(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  for (const auto& task : unfinished_) {
    if (task->interest() == Interest::kAwaited) mark_cancelled(*task, cause);
  }
}

void Scheduler::cancel_deadlocked(const Error& cause, bool as_last_resort) {
  auto tasks = unfinished(nullptr);
  std::erase_if(tasks, [](const auto& task) {
    return task->waiters_.load() == 0 || task->interest() != Interest::kAwaited;
  });
  for (const auto& task : tasks) {
    if (as_last_resort || !task->parts_.fails_last) cancel(*task, cause);
  }
  if (tasks.empty()) cancel_awaited(cause);
}

void Scheduler::on_failure() {
  failure_.store(true);
  urgent_.store(true);
  bell_.ring(kEverybody);
}

}  // namespace stretto::detail
