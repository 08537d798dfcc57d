// Callbacks of tasks, and the place in line of the calls that they issue.
//
// A callback that is attached to a finished task runs at once, so its calls come before whatever
// the program issues next. One that is attached earlier runs on the pool, where its calls would
// race with the program's and could pair up differently on each rank; DDP's PowerSGD hook does just
// this. So attaching can put a CallbackTurn at the end of the task's queue. The callback's calls
// pass through a queue of their own, which runs when the CallbackTurn is at the front. The order is
// then the same either way.
#include <pthread.h>

#include <ctime>

#include "call/streams.h"
#include "sched/backoff.h"
#include "sched/scheduler.h"

namespace stretto::detail {

struct Scheduler::CallbackSlot {
  enum class State : std::uint8_t { kOpen, kClosed, kOvertaken };

  std::shared_ptr<TaskQueue> queue = std::make_shared<TaskQueue>();
  // Guarded by the scheduler's mutex.
  State state = State::kOpen;
  std::optional<clockid_t> cpu_clock;  // The CPU clock of the thread that runs the callback.
  bool returned = false;
};

thread_local Scheduler::CallbackSlot* Scheduler::current_slot_ = nullptr;

class Scheduler::CallbackTurn final : public StateMachine {
 public:
  CallbackTurn(Scheduler& scheduler, std::shared_ptr<CallbackSlot> slot)
      : scheduler_(scheduler), slot_(std::move(slot)) {}

  Progress advance() override {
    const std::scoped_lock lock(scheduler_.mutex_);
    TaskQueue& queue = *slot_->queue;
    const bool first = !std::exchange(begun_, true);
    if (first) {
      queue.busy_.store(false);
      scheduler_.start_next(queue);
    }
    const bool has_calls = queue.busy_.load() || queue.cancellations_ > 0;
    if (!has_calls && (slot_->returned || idle_ticks_ >= kMaxIdleTicks)) {
      slot_->state =
          slot_->returned ? CallbackSlot::State::kClosed : CallbackSlot::State::kOvertaken;
      return Progress::kDone;
    }
    return first ? Progress::kMoved : Progress::kBlocked;
  }

  // The callback may be waiting for a call that is queued behind it. If it neither computes nor
  // calls for long enough, it loses its place.
  Progress inspect(Interest /*interest*/) override {
    {
      const std::scoped_lock lock(scheduler_.mutex_);
      const Duration cpu_time = slot_->cpu_clock ? time_on(*slot_->cpu_clock) : Duration(0);
      const bool runs = cpu_time > Duration(0);
      const bool computes = cpu_time - std::exchange(cpu_time_, cpu_time) > kTick / 20;
      const bool in_the_way = !slot_->queue->outer_queue_->waiting_.empty();
      idle_ticks_ =
          runs && in_the_way && !computes && !slot_->queue->busy_.load() ? idle_ticks_ + 1 : 0;
    }
    return advance();
  }

  // While the callback has a call in flight, that call says whom it awaits.
  BlockedOn blocked_on() override { return {.computing = !slot_->queue->busy_.load()}; }

  Error give_up(const Error& cause) override {
    const std::scoped_lock lock(scheduler_.mutex_);
    slot_->state = CallbackSlot::State::kOvertaken;
    for (TaskQueue& queue = *slot_->queue; !queue.waiting_.empty();)
      scheduler_.mark_cancelled(*queue.waiting_.front(), cause);
    return cause;
  }

 private:
  static constexpr int kMaxIdleTicks = 200;

  Scheduler& scheduler_;
  std::shared_ptr<CallbackSlot> slot_;
  bool begun_ = false;
  int idle_ticks_ = 0;
  Duration cpu_time_{};
};

bool Scheduler::set_callback(Task& task, std::function<void()> callback, bool keeps_order) {
  const StreamId stream = current_stream();
  const auto slot = std::make_shared<CallbackSlot>();
  std::unique_lock lock(mutex_);
  if (task.done()) return false;
  ++task.interest_;
  task.callbacks_.emplace_back([this, slot, stream, callback = std::move(callback)] {
    run_callback(*slot, stream, callback);
  });
  keeps_order |= current_slot_ != nullptr;
  if (!keeps_order || task.parts_.kind != TaskKind::kCollective || stream != task.parts_.stream) {
    return true;
  }
  const std::shared_ptr<TaskQueue>& queue = task.parts_.queue;
  slot->queue->outer_queue_ = queue->outer_queue_ ? queue->outer_queue_ : queue;
  slot->queue->busy_.store(true);
  const auto turn = std::make_shared<Task>(
      runtime_, Submission{.kind = TaskKind::kCallbackTurn,
                           .queue = slot->queue->outer_queue_,
                           .state_machine = std::make_unique<CallbackTurn>(*this, slot)});
  enqueue(turn);
  const bool started = !turn->queued_;
  lock.unlock();
  if (started) kick();
  return true;
}

bool Scheduler::add_observer(Task& task, std::function<void()> callback) {
  const std::scoped_lock lock(mutex_);
  if (task.done()) return false;
  task.callbacks_.emplace_back([stream = current_stream(), callback = std::move(callback)] {
    set_current_stream(stream);
    callback();
  });
  return true;
}

void Scheduler::run_callback(CallbackSlot& slot, StreamId stream,
                             const std::function<void()>& callback) {
  const bool has_turn = slot.queue->outer_queue_ != nullptr;
  if (clockid_t clock{}; has_turn && pthread_getcpuclockid(pthread_self(), &clock) == 0) {
    const std::scoped_lock lock(mutex_);
    slot.cpu_clock = clock;
  }
  current_slot_ = has_turn ? &slot : nullptr;
  set_current_stream(stream);
  callback();
  current_slot_ = nullptr;
  if (!has_turn) return;
  {
    const std::scoped_lock lock(mutex_);
    slot.returned = true;
  }
  View view;
  begin_driving();
  pass(view, kNobody);
  end_driving(view);
}

void Scheduler::redirect(Task& task) {
  const CallbackSlot* slot = current_slot_;
  if (slot == nullptr || slot->queue->outer_queue_ != task.parts_.queue) return;
  if (slot->state == CallbackSlot::State::kOpen) {
    task.parts_.queue = slot->queue;
  } else {
    task.cancel_cause_ = Error(
        ErrorKind::kAborted, "a future's callback made a call after later calls had overtaken it");
    task.cancelled_.store(true);
  }
}

}  // namespace stretto::detail
