// The engine's bookkeeping: a task's way from submission through its lane to its end.
#include <algorithm>
#include <limits>
#include <thread>

#include "runtime/engine.h"

namespace stretto::detail {
namespace {

constexpr std::uint64_t kUnreported = std::numeric_limits<std::uint64_t>::max();

}  // namespace

std::shared_ptr<Task> Engine::submit(Submission submission) {
  sweep();
  auto task = std::make_shared<Task>(runtime_, std::move(submission));
  std::unique_lock lock(mutex_);
  const std::uint64_t activations = activations_.load();
  enqueue(task);
  // Claimed from the start, so that sends and receives begin in the order of their submission.
  const bool started = !task->queued_;
  task->claimed_.store(started);
  note_use(lock);

  Progress progress = started ? step(*task, kNobody) : Progress::kBlocked;
  if (started && progress != Progress::kDone) {
    progress = step(*task, kProgress);
    if (progress != Progress::kDone) task->claimed_.store(false, std::memory_order_release);
  }
  if (progress == Progress::kMoved || activations_.load() > activations + (started ? 1 : 0)) {
    kick();
  }
  return task;
}

std::shared_ptr<Task> Engine::adopt(Operation& operation, std::shared_ptr<Lane> lane,
                                    const void* owner) {
  const TaskKind kind = lane ? TaskKind::kCollective : TaskKind::kTransfer;
  auto task = std::make_shared<Task>(
      runtime_, Submission{.kind = kind, .lane = std::move(lane), .owner = owner});
  task->operation_ = &operation;
  task->holds_lane_ = kind == TaskKind::kCollective;
  std::unique_lock lock(mutex_);
  task->place_ = unfinished_.insert(unfinished_.end(), task);
  activate(task);
  note_use(lock);
  return task;
}

// Also unlocks.
void Engine::note_use(std::unique_lock<std::mutex>& lock) {
  used_ = true;
  const bool dormant = std::exchange(dormant_, false);
  lock.unlock();
  if (dormant) bell_.ring(kProgress);
}

void Engine::enqueue(const std::shared_ptr<Task>& task) {
  task->place_ = unfinished_.insert(unfinished_.end(), task);
  if (!task->parts_.lane) return activate(task);
  redirect(*task);
  Lane& lane = *task->parts_.lane;
  task->index_ = lane.issued_++;
  task->queued_ = true;
  lane.queue_.push_back(task);
  ++lane.detours_;
  start_next(lane);
}

void Engine::start_next(Lane& lane) {
  if (lane.queue_.empty() || lane.busy_.exchange(true)) return;
  const std::shared_ptr<Task> task = std::move(lane.queue_.front());
  lane.queue_.pop_front();
  --lane.detours_;
  task->queued_ = false;
  task->holds_lane_ = true;
  inherit_error(*task);
  activate(task);
}

void Engine::activate(const std::shared_ptr<Task>& task) {
  running_.push_back(task);
  ++version_;
  ++activations_;
}

void Engine::resume(Lane& lane) {
  {
    const std::scoped_lock lock(mutex_);
    start_next(lane);
  }
  kick();
}

void Engine::release_lane(Task& task) {
  if (!std::exchange(task.holds_lane_, false)) return;
  task.parts_.lane->busy_.store(false);
  start_next(*task.parts_.lane);
}

void Engine::finish(Task& task, std::optional<Error> error) {
  task.source_ = task.operation_->source();
  task.error_ = std::move(error);
  task.parts_.operation.reset();
  if (task.parts_.job) task.parts_.job->ended(task.error_, task.source_);
  {
    const std::scoped_lock lock(mutex_);
    if (task.parts_.job) {
      shelf_.push_back(std::move(task.parts_.job));
      shelved_.store(true, std::memory_order_release);
    }
    pass_on_error(task);
    task.done_.store(true);
    for (auto& callback : std::exchange(task.callbacks_, {})) pool_.submit(std::move(callback));
    release_lane(task);
    std::erase(running_, *task.place_);
    ++version_;
    unfinished_.erase(task.place_);
  }
  if (dozers_.load() > 0) bell_.ring(kCallers);
}

void Engine::clear_shelf() {
  std::unique_lock lock(mutex_);
  if (only_sweeper_ != std::thread::id() && only_sweeper_ != std::this_thread::get_id()) return;
  auto jobs = std::exchange(shelf_, {});
  shelved_.store(false, std::memory_order_release);
  ++sweepers_;
  lock.unlock();
  jobs.clear();
  lock.lock();
  --sweepers_;
}

void Engine::leave_sweeping_to_this_thread() {
  const std::scoped_lock lock(mutex_);
  only_sweeper_ = std::this_thread::get_id();
}

bool Engine::is_quiet() {
  const std::scoped_lock lock(mutex_);
  return sweepers_ == 0 && pool_.idle();
}

void Engine::set_taint(Lane& lane, bool tainted) {
  if (std::exchange(lane.tainted_, tainted) != tainted) lane.detours_ += tainted ? 1 : -1;
}

void Engine::inherit_error(Task& task) {
  Lane& lane = *task.parts_.lane;
  if (!lane.error_) return;
  if (task.index_ >= lane.reported_at_) {
    lane.error_.reset();
    set_taint(lane, false);
  } else if (task.parts_.kind == TaskKind::kLocal ||
             (lane.tainted_ && task.parts_.kind != TaskKind::kHold)) {
    task.doom_ = lane.error_;
    task.doomed_.store(true);
  }
}

void Engine::pass_on_error(Task& task) {
  if (!task.error_ || !task.parts_.lane || task.parts_.kind == TaskKind::kTransfer) return;
  Lane& lane = *task.parts_.lane;
  if (!lane.error_) {
    lane.error_ = task.error_;
    lane.reported_at_ = kUnreported;
  }
  if (task.parts_.kind == TaskKind::kLocal) set_taint(lane, true);
}

void Engine::mark_reported(Task& task) {
  const std::scoped_lock lock(mutex_);
  // Only once for each task, so that waiting again cannot hide a later error.
  if (const std::shared_ptr<Lane> lane = std::move(task.parts_.lane)) {
    lane->reported_at_ = std::min(lane->reported_at_, lane->issued_);
  }
}

void Engine::doom(Task& task, const Error& cause) {
  if (task.done()) return;
  if (!task.doomed_.load()) task.doom_ = cause;
  task.doomed_.store(true);
  if (!std::exchange(task.queued_, false)) return;
  Lane& lane = *task.parts_.lane;
  lane.queue_.erase(std::find(lane.queue_.begin(), lane.queue_.end(), *task.place_));
  --lane.detours_;
  activate(*task.place_);
}

void Engine::cancel(Task& task, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  doom(task, cause);
}

void Engine::cancel_awaited(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  for (const auto& task : unfinished_) {
    if (task->interest() == Interest::kAwaited) doom(*task, cause);
  }
}

void Engine::on_failure() {
  failure_.store(true);
  urgent_.store(true);
  bell_.ring(kEverybody);
}

std::vector<std::shared_ptr<Task>> Engine::unfinished(const void* owner) {
  std::vector<std::shared_ptr<Task>> tasks;
  const std::scoped_lock lock(mutex_);
  std::ranges::copy_if(unfinished_, std::back_inserter(tasks), [&](const auto& task) {
    return owner == nullptr || task->parts_.owner == owner;
  });
  return tasks;
}

void Engine::drain(const void* owner, Duration grace) {
  const auto tasks = unfinished(owner);
  std::uint64_t steps_before = 0;
  for (auto since = Clock::now();; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    std::uint64_t steps = 0;
    for (const auto& task : tasks) steps += task->steps_.load();
    if (std::exchange(steps_before, steps) != steps) since = Clock::now();
    if (std::ranges::all_of(tasks, &Task::done) || Clock::now() - since >= grace) return;
  }
}

void Engine::flush(const void* owner) {
  try {
    for (const auto& task : unfinished(owner)) {
      if (task->kind() == TaskKind::kCollective) task->wait();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its handle still reports it.
  }
}

bool Engine::try_go_dormant() {
  const std::scoped_lock lock(mutex_);
  dormant_ = !std::exchange(used_, false) && unfinished_.empty() && pool_.idle();
  return dormant_;
}

}  // namespace stretto::detail
