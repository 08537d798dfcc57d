// How drivers step the engine's running tasks.
#include <thread>

#include "base/errors.h"
#include "runtime/engine.h"

namespace stretto::detail {

void Engine::refresh(View& view) {
  if (view.version == version_.load()) return;
  const std::scoped_lock lock(mutex_);
  view.tasks = running_;
  view.version = version_.load();
}

// The caller has claimed the task. A finished task stays claimed.
Progress Engine::step(Task& task, Sleepers then_wake, Look look) {
  Operation& operation = *task.operation_;
  std::optional<Error> error;
  Progress progress = Progress::kDone;
  try {
    if (task.doomed_.load()) {
      const std::scoped_lock lock(mutex_);
      error = task.doom_;
    } else if (look == Look::kInspect) {
      progress = operation.inspect(task.interest());
    } else {
      operation.wake_on_change(then_wake);
      progress = operation.advance();
    }
  } catch (const std::exception&) {
    error = as_error(std::current_exception());
  }
  if (progress == Progress::kBlocked) return progress;
  ++moves_;
  const bool first = task.steps_++ == 0;
  if (progress == Progress::kDone) {
    finish(task, error ? std::optional(operation.give_up(*error)) : std::nullopt);
  } else if (first && task.parts_.kind == TaskKind::kTransfer) {
    const std::scoped_lock lock(mutex_);
    release_lane(task);
  }
  return progress;
}

bool Engine::try_step(Task& task, Sleepers then_wake, Look look) {
  if (task.claimed_.exchange(true, std::memory_order_acquire)) return true;
  const Progress progress = step(task, then_wake, look);
  if (progress != Progress::kDone) task.claimed_.store(false, std::memory_order_release);
  return progress != Progress::kBlocked;
}

bool Engine::pass(View& view, Sleepers then_wake) {
  refresh(view);
  bool moved = false;
  for (const auto& task : view.tasks) moved |= try_step(*task, then_wake);
  return moved;
}

bool Engine::inspect(View& view) {
  if (failure_.exchange(false)) {
    const std::scoped_lock lock(mutex_);
    for (const auto& task : unfinished_) {
      if (task->queued_ && task->operation_->refused()) {
        doom(*task, Error(ErrorKind::kAborted, "its group has failed"));
      }
    }
  }
  refresh(view);
  bool moved = false;
  for (const auto& task : view.tasks) {
    // A spinning caller holds the claim most of the time, but only for a moment each time.
    for (int attempt = 0; attempt < 1000 && task->claimed_.load() && !task->done(); ++attempt) {
      std::this_thread::yield();
    }
    moved |= try_step(*task, kNobody, Look::kInspect);
  }
  return moved;
}

std::optional<std::vector<Stall>> Engine::survey(View& view) {
  if (pass(view, kCallers)) return std::nullopt;
  std::vector<Stall> stalls;
  for (const auto& task : view.tasks) {
    // A transfer that nobody wants yet cannot make this process do anything.
    if (task->parts_.kind == TaskKind::kTransfer && task->interest() == Interest::kNone) continue;
    if (task->claimed_.exchange(true, std::memory_order_acquire)) return std::nullopt;
    stalls.push_back(task->operation_->stall());
    task->claimed_.store(false, std::memory_order_release);
  }
  return stalls;
}

Stall Engine::stall_of(Task& task) {
  std::shared_ptr<Task> blocker = task.shared_from_this();
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& other : running_) {
      if (task.queued_ && other->holds_lane_ && other->parts_.lane == task.parts_.lane) {
        blocker = other;
      }
    }
    if (blocker->queued_) return {};
  }
  while (blocker->claimed_.exchange(true, std::memory_order_acquire)) {
    if (blocker->done()) return {};
    std::this_thread::yield();
  }
  Stall stall = blocker->operation_->stall();
  blocker->claimed_.store(false, std::memory_order_release);
  return stall;
}

void Engine::end_helping(View& view) {
  if (--helpers_ == 0 && pass(view, kProgress)) kick();
}

void Engine::doze(View& view, const Task& awaited, Duration limit) {
  const std::uint32_t rings = bell_.rings();
  --helpers_;
  ++dozers_;
  if (!pass(view, kCallers) && !awaited.done()) bell_.sleep(rings, kCallers, limit);
  --dozers_;
  ++helpers_;
}

void Engine::kick() {
  if (!helped()) bell_.ring(kProgress);
}

}  // namespace stretto::detail
