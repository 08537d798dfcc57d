// The scheduler's bookkeeping: a task's way through its queue to its end.
#include <algorithm>
#include <thread>

#include "base/stopwatch.h"
#include "sched/scheduler.h"

namespace stretto::detail {

void Scheduler::enqueue(const std::shared_ptr<Task>& task) {
  task->position_ = unfinished_.insert(unfinished_.end(), task);
  if (!task->parts_.queue) return activate(task);
  redirect(*task);
  TaskQueue& queue = *task->parts_.queue;
  task->index_ = queue.issued_++;
  task->queued_ = true;
  queue.waiting_.push_back(task);
  ++queue.slow_path_count_;
  start_next(queue);
}

void Scheduler::start_next(TaskQueue& queue) {
  if (queue.waiting_.empty() || queue.cancellations_ > 0 || queue.busy_.exchange(true)) return;
  const std::shared_ptr<Task> task = std::move(queue.waiting_.front());
  queue.waiting_.pop_front();
  --queue.slow_path_count_;
  task->queued_ = false;
  task->holds_queue_ = true;
  inherit_error(*task);
  activate(task);
}

void Scheduler::visit_queued_behind(const StateMachine& running,
                                    const std::function<bool(const CallSequence&)>& visit) {
  const std::scoped_lock lock(mutex_);
  // An older task that is just finishing may have had its state machine at the same address.
  const auto found =
      std::ranges::find(running_.rbegin(), running_.rend(), &running, &Task::state_machine_);
  if (found == running_.rend() || !(*found)->holds_queue_) return;
  const Submission& head = (*found)->parts_;
  if (head.queue->error_) return;  // The inputs of the calls behind it may not be trustworthy.
  for (const auto& task : head.queue->waiting_) {
    const Submission& next = task->parts_;
    const bool follows = next.kind == TaskKind::kCollective && next.owner == head.owner &&
                         next.call_sequence && !task->cancelled_.load();
    if (!follows || !visit(*next.call_sequence)) return;
  }
}

void Scheduler::activate(const std::shared_ptr<Task>& task) {
  running_.push_back(task);
  ++version_;
  ++activations_;
}

void Scheduler::park(Task& task) {
  const std::scoped_lock lock(mutex_);
  if (task.cancelled_.load() || task.parked_.exchange(true)) return;
  // add_waiter raises the count and then looks at `parked_`, so one of the two sees the other.
  if (task.waiters_.load() > 0) return task.parked_.store(false);
  ++parked_tasks_;
  std::erase(running_, *task.position_);
  ++version_;
}

void Scheduler::reactivate(Task& task) {
  if (!task.parked_.exchange(false)) return;
  --parked_tasks_;
  activate(*task.position_);
}

void Scheduler::unpark(Task& task) {
  if (!task.parked_.load()) return;
  {
    const std::scoped_lock lock(mutex_);
    reactivate(task);
  }
  kick();
}

void Scheduler::add_waiter(Task& task, int change) {
  task.waiters_ += change;
  if (change > 0) unpark(task);
}

std::vector<std::shared_ptr<Task>> Scheduler::scan_inactive() {
  std::vector<std::shared_ptr<Task>> wanted;
  const std::scoped_lock lock(mutex_);
  for (const auto& task : unfinished_) {
    const bool parked = task->parked_.load();
    if (!parked && !task->queued_) continue;
    if (task->state_machine_->group_failed()) {
      mark_cancelled(*task, Error(ErrorKind::kAborted, "its group has failed"));
    } else if (parked && task->interest() != Interest::kNone) {
      wanted.push_back(task);
    }
  }
  return wanted;
}

void Scheduler::resume(TaskQueue& queue) {
  {
    const std::scoped_lock lock(mutex_);
    start_next(queue);
  }
  kick();
}

void Scheduler::release_queue(Task& task) {
  if (std::exchange(task.was_cancelled_in_queue_, false)) {
    --task.parts_.queue->cancellations_;
    --task.parts_.queue->slow_path_count_;
  } else if (std::exchange(task.holds_queue_, false)) {
    task.parts_.queue->busy_.store(false);
  } else {
    return;
  }
  start_next(*task.parts_.queue);
}

void Scheduler::finish(Task& task, std::optional<Error> error) {
  unpark(task);  // scan_inactive uses the state machine of a parked task.
  task.source_ = task.state_machine_->source();
  task.error_ = std::move(error);
  task.parts_.state_machine.reset();
  if (task.parts_.call_sequence) task.parts_.call_sequence->ended(task.error_, task.source_);
  {
    const std::scoped_lock lock(mutex_);
    if (task.parts_.call_sequence) {
      deferred_frees_.push_back(std::move(task.parts_.call_sequence));
      has_deferred_frees_.store(true, std::memory_order_release);
    }
    pass_on_error(task);
    task.done_.store(true);
    for (auto& callback : std::exchange(task.callbacks_, {})) pool_.submit(std::move(callback));
    release_queue(task);
    std::erase(running_, *task.position_);
    ++version_;
    unfinished_.erase(task.position_);
  }
  if (sleepers_.load() > 0) bell_.ring(kCallers);
}

void Scheduler::free_deferred_now() {
  std::unique_lock lock(mutex_);
  if (only_freeing_thread_ != std::thread::id() &&
      only_freeing_thread_ != std::this_thread::get_id())
    return;
  auto call_sequences = std::exchange(deferred_frees_, {});
  has_deferred_frees_.store(false, std::memory_order_release);
  ++freeing_threads_;
  lock.unlock();
  call_sequences.clear();
  lock.lock();
  --freeing_threads_;
}

void Scheduler::free_only_on_this_thread() {
  const std::scoped_lock lock(mutex_);
  only_freeing_thread_ = std::this_thread::get_id();
}

bool Scheduler::is_quiet() {
  const std::scoped_lock lock(mutex_);
  return freeing_threads_ == 0 && pool_.idle();
}

std::vector<std::shared_ptr<Task>> Scheduler::unfinished(const void* owner) {
  std::vector<std::shared_ptr<Task>> tasks;
  const std::scoped_lock lock(mutex_);
  std::ranges::copy_if(unfinished_, std::back_inserter(tasks), [&](const auto& task) {
    return owner == nullptr || task->parts_.owner == owner;
  });
  return tasks;
}

void Scheduler::drain(const void* owner, Duration grace) {
  const auto tasks = unfinished(owner);
  std::uint64_t steps_before = 0;
  for (Stopwatch standstill;; std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    std::uint64_t steps = 0;
    for (const auto& task : tasks) steps += task->steps_.load();
    if (std::exchange(steps_before, steps) != steps) standstill = Stopwatch();
    if (std::ranges::all_of(tasks, &Task::done) || standstill.elapsed() >= grace) return;
  }
}

void Scheduler::flush(const void* owner) {
  try {
    for (const auto& task : unfinished(owner)) {
      if (task->kind() == TaskKind::kCollective) task->wait();
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its handle still reports it.
  }
}

}  // namespace stretto::detail
