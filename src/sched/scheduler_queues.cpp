// The scheduler's bookkeeping: a task's way from submission through its queue to its end.
#include <algorithm>
#include <limits>
#include <thread>

#include "base/stopwatch.h"
#include "sched/runtime.h"
#include "sched/wait_predictor.h"

namespace stretto::detail {
namespace {

constexpr std::uint64_t kUnreported = std::numeric_limits<std::uint64_t>::max();
constexpr Duration kLongestEagerRun = 20 * WaitPredictor::kHandOver;

}  // namespace

std::shared_ptr<Task> Scheduler::submit(Submission submission) {
  free_deferred();
  wait_predictor.note_next_call();
  const bool is_collective = submission.kind == TaskKind::kCollective && submission.call_sequence;
  const Site site = is_collective ? submission.call_sequence->site : Site();
  const bool may_spin = is_collective && !submission.needs_engine_threads &&
                        runtime_.oversubscription() == Oversubscription::kNone;
  auto task = std::make_shared<Task>(runtime_, std::move(submission));
  std::unique_lock lock(mutex_);
  const std::uint64_t activations = activations_.load();
  enqueue(task);
  // The task is claimed before the mutex is released, so that sends and receives begin in the order
  // of their submission.
  const bool started = !task->queued_;
  task->claimed_.store(started);
  note_use_and_unlock(lock);

  Progress progress = started ? step(*task, kNobody, StepMode::kStart) : Progress::kBlocked;
  while (started && progress != Progress::kDone && task->state_machine_->spin_if_small()) {
    progress = step(*task, kNobody, StepMode::kStart);
  }
  const bool is_unfinished = progress != Progress::kDone;
  if (is_unfinished && may_spin && wait_predictor.expects_wait(site)) {
    begin_driving();
    if (started) task->claimed_.store(false, std::memory_order_release);
    drive_while_it_moves(*task);
    wait_predictor.note_return(*task, site);
    return task;
  }
  if (started && is_unfinished) {
    progress = step(*task, kProgress);
    if (progress != Progress::kDone) task->claimed_.store(false, std::memory_order_release);
  }
  if (progress == Progress::kMoved || activations_.load() > activations + (started ? 1 : 0)) {
    kick();
  }
  if (is_unfinished && may_spin) wait_predictor.note_return(*task, site);
  return task;
}

// The prediction may be wrong, so this stops as soon as a peer is late. It also stops after 2 ms,
// since a hand-over adds little to a longer call. It ends the driving that the caller has begun.
void Scheduler::drive_while_it_moves(const Task& task) {
  View view;
  const Clock::time_point start = Clock::now();
  for (Clock::time_point moved_at = start; !task.done(); cpu_relax()) {
    const std::uint64_t moves = view.moves;
    pass(view, kNobody);
    const Clock::time_point now = Clock::now();
    if (view.moves != moves) moved_at = now;
    if (now - moved_at > WaitPredictor::kHandOver || now - start > kLongestEagerRun) break;
  }
  end_driving(view);
}

std::shared_ptr<Task> Scheduler::adopt(StateMachine& state_machine,
                                       std::shared_ptr<TaskQueue> queue, const void* owner,
                                       bool needs_engine_threads) {
  const TaskKind kind = queue ? TaskKind::kCollective : TaskKind::kTransfer;
  auto task =
      std::make_shared<Task>(runtime_, Submission{.kind = kind,
                                                  .queue = std::move(queue),
                                                  .owner = owner,
                                                  .needs_engine_threads = needs_engine_threads});
  task->state_machine_ = &state_machine;
  task->holds_queue_ = kind == TaskKind::kCollective;
  std::unique_lock lock(mutex_);
  task->position_ = unfinished_.insert(unfinished_.end(), task);
  activate(task);
  note_use_and_unlock(lock);
  return task;
}

void Scheduler::note_use_and_unlock(std::unique_lock<std::mutex>& lock) {
  used_ = true;
  const bool dormant = std::exchange(dormant_, false);
  lock.unlock();
  if (dormant) bell_.ring(kProgress);
}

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

bool Scheduler::try_go_dormant() {
  const std::scoped_lock lock(mutex_);
  dormant_ = !std::exchange(used_, false) && unfinished_.empty() && pool_.idle();
  return dormant_;
}

}  // namespace stretto::detail
