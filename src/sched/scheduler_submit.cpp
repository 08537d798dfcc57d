// How a task enters the scheduler, and the steps that the submitting thread takes itself.
#include <utility>

#include "sched/runtime.h"
#include "sched/wait_predictor.h"

namespace stretto::detail {
namespace {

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

  Progress progress = started ? start(*task) : Progress::kBlocked;
  const bool is_unfinished = progress != Progress::kDone;
  if (is_unfinished && may_spin && wait_predictor.expects_wait(site)) {
    begin_driving();
    if (started) task->claimed_.store(false, std::memory_order_release);
    drive_while_it_moves(*task);
  } else {
    if (started && is_unfinished) progress = hand_over(*task);
    const bool has_started_others = activations_.load() > activations + (started ? 1 : 0);
    if (progress == Progress::kMoved || has_started_others) kick();
  }
  if (is_unfinished && may_spin) wait_predictor.note_return(*task, site);
  return task;
}

// Takes the first steps of a task that the caller has claimed. A small call often ends within them.
Progress Scheduler::start(Task& task) {
  Progress progress = step(task, kNobody, StepMode::kStart);
  while (progress != Progress::kDone && task.state_machine_->spin_if_small()) {
    progress = step(task, kNobody, StepMode::kStart);
  }
  return progress;
}

// Takes one more step, which registers to wake the progress thread, and gives up the claim.
Progress Scheduler::hand_over(Task& task) {
  const Progress progress = step(task, kProgress);
  if (progress != Progress::kDone) task.claimed_.store(false, std::memory_order_release);
  return progress;
}

// The prediction may be wrong, so this stops as soon as a peer is late. It also stops after 2 ms,
// since a hand-over adds little to a longer call. It ends the driving that the caller has begun.
void Scheduler::drive_while_it_moves(const Task& task) {
  View view;
  const Clock::time_point began = Clock::now();
  for (Clock::time_point moved_at = began; !task.done(); cpu_relax()) {
    const std::uint64_t moves = view.moves;
    pass(view, kNobody);
    const Clock::time_point now = Clock::now();
    if (view.moves != moves) moved_at = now;
    if (now - moved_at > WaitPredictor::kHandOver || now - began > kLongestEagerRun) break;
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

bool Scheduler::try_go_dormant() {
  const std::scoped_lock lock(mutex_);
  dormant_ = !std::exchange(used_, false) && unfinished_.empty() && pool_.idle();
  return dormant_;
}

}  // namespace stretto::detail
