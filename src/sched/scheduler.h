#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "call/streams.h"
#include "sched/blocked_on.h"
#include "sched/language_hooks.h"
#include "sched/pool.h"
#include "sched/task.h"
#include "shm/doorbell.h"

namespace stretto::detail {

class Runtime;

// Orders tasks in their queues and steps those whose turn has come. It has no thread of its own:
// the progress thread drives it, and so does every caller that waits.
//
// A thread claims a task for each step, by exchanging Task::claimed_ with acquire, and clears that
// flag with release afterwards. So the steps of one task never overlap, and each sees all that the
// last one wrote. A finished task stays claimed, so a driver whose View is out of date never
// touches its state machine, which may be gone.
//
// No wake-up is lost. The last thread to stop driving makes one more pass, in which each task
// registers to wake a thread when it can advance. If that pass advanced a task, it wakes the
// progress thread. A thread sleeps without this pass only if another caller is still driving, and
// that caller makes the pass later. A task that another thread has claimed counts as having
// advanced, so no thread sleeps on an outdated view of it.
class Scheduler {
 public:
  // A driver's copy of the list of running tasks.
  struct View {
    std::uint64_t version = 0;
    std::vector<std::shared_ptr<Task>> tasks;
    std::uint64_t moves = 0;  // Counts the steps of this driver's own that moved a task.
  };

  Scheduler(Runtime& runtime, Doorbell& bell) : runtime_(runtime), bell_(bell) {}

  // Takes the first steps on the calling thread, if it is the task's turn. If the thread is
  // expected to wait at once (see WaitPredictor), it drives all tasks for up to 2 ms instead.
  std::shared_ptr<Task> submit(Submission submission);

  // Takes over a state machine that a blocking call has begun, and its queue if it holds one. The
  // caller must wait for the task.
  std::shared_ptr<Task> adopt(StateMachine& state_machine, std::shared_ptr<TaskQueue> queue,
                              const void* owner, bool needs_engine_threads);

  // Frees a queue that a blocking call took with TaskQueue::try_enter, and starts its next task.
  void leave(TaskQueue& queue) {
    queue.busy_.store(false);
    if (queue.slow_path_count_.load() != 0) resume(queue);
  }

  // Calls `visit` for the collectives of the same group that will run right after `running`, in
  // their order and while it returns true. None of them can end meanwhile, so their buffers stay.
  void visit_queued_behind(const StateMachine& running,
                           const std::function<bool(const CallSequence&)>& visit);

  // Destroys the call sequences of finished tasks. Only the program's threads call it.
  void free_deferred() {
    if (has_deferred_frees_.load(std::memory_order_acquire)) free_deferred_now();
  }
  // For the exit of the process, when Python would kill any other thread that drops a tensor.
  void free_only_on_this_thread();
  // Whether no thread runs a callback or host work, or destroys call sequences.
  bool is_quiet();

  // Steps every running task once, and says whether any moved. Each task first asks that
  // `then_wake` be woken when it can advance.
  bool pass(View& view, Sleepers then_wake);
  // Inspects every running task, and now and then the parked ones. It cancels the queued and parked
  // tasks of groups that have failed.
  bool inspect(View& view);
  // Steps every running task, and returns the calls that keep this process from moving. Those that
  // a thread waits for come first. The list is empty if no task has a waiter or a callback, or if
  // one is computing. There is no list if a task has moved, or another thread has claimed one.
  std::optional<std::vector<CallAndPeers>> blocked_calls(View& view);
  // What this task, or else the one that it is queued behind, is blocked on.
  BlockedOn blocked_on(Task& task);

  // A caller is awake and driving between these two.
  void begin_driving() { ++drivers_; }
  void end_driving(View& view);
  // Sleeps unless a task moves or `awaited` is done. Only a caller that is driving may call it.
  void sleep(View& view, const Task& awaited, Duration limit);
  bool has_driver() const { return drivers_.load() > 0; }
  // Makes sure that a pass follows, by waking the progress thread unless a caller is driving.
  void kick();

  // Has the task fail at its next step.
  void cancel(Task& task, const Error& cause);
  void cancel_awaited(const Error& cause);
  // Cancels the tasks that threads wait for without a limit, or if there are none, the awaited
  // ones. Those that are marked `fails_last` are cancelled only `as_last_resort`.
  void cancel_deadlocked(const Error& cause, bool as_last_resort);
  // A group has failed: its tasks and waiters must find out now.
  void on_failure();
  // The unfinished tasks of `owner`, or of all owners if that is null.
  std::vector<std::shared_ptr<Task>> unfinished(const void* owner);
  // Returns when `owner` has none of its present tasks left, or none has moved for `grace`.
  void drain(const void* owner, Duration grace);

  // Waits for the collectives of `owner`, and ignores their errors.
  void flush(const void* owner);

  // For Task.
  bool set_callback(Task& task, std::function<void()> callback, bool keeps_order);
  bool add_observer(Task& task, std::function<void()> callback);
  static void add_interest(Task& task, int change) { task.interest_ += change; }
  void add_waiter(Task& task, int change);
  void park(Task& task);
  void unpark(Task& task);
  void mark_reported(Task& task);

  // A thread inside Task::wait. The entry is on its stack.
  struct WaitingThread {
    pthread_t thread;
    bool is_unlimited;  // It is false for a thread of the pool, which goes on by itself.
    WaitingThread* next = nullptr;
  };
  void list_waiting_thread(WaitingThread& entry);
  void unlist_waiting_thread(const WaitingThread& entry);

  // For the progress thread.
  WaitingThreads waiting_threads();
  bool take_urgency() { return urgent_.exchange(false); }
  // True if there is nothing to watch; the next submit then rings the progress thread.
  bool try_go_dormant();

  std::uint64_t moves() const { return moves_.load(); }
  Pool& pool() { return pool_; }

 private:
  class CallbackTurn;
  struct CallbackSlot;
  enum class StepMode : std::uint8_t {
    kStart,  // Like kAdvance, but without calling StateMachine::wake_on_change.
    kAdvance,
    kInspect
  };

  Progress start(Task& task);
  Progress hand_over(Task& task);
  void drive_while_it_moves(const Task& task);
  void refresh(View& view);
  Progress step(Task& task, Sleepers then_wake, StepMode mode = StepMode::kAdvance);
  bool try_step(View& view, Task& task, Sleepers then_wake, StepMode mode = StepMode::kAdvance);
  void finish(Task& task, std::optional<Error> error);
  void resume(TaskQueue& queue);
  void free_deferred_now();
  void run_callback(CallbackSlot& slot, StreamId stream, const std::function<void()>& callback);
  void note_use_and_unlock(std::unique_lock<std::mutex>& lock);
  // Cancels the queued and parked tasks of failed groups. Returns the parked tasks that somebody
  // has polled or attached a callback to.
  std::vector<std::shared_ptr<Task>> scan_inactive();

  // These need the mutex.
  void enqueue(const std::shared_ptr<Task>& task);
  void start_next(TaskQueue& queue);
  void activate(const std::shared_ptr<Task>& task);
  void reactivate(Task& task);
  void release_queue(Task& task);
  void mark_cancelled(Task& task, const Error& cause);
  static void inherit_error(Task& task);
  static void pass_on_error(Task& task);
  static void set_taint(TaskQueue& queue, bool tainted);
  static void redirect(Task& task);

  // The slot of the callback that this thread runs.
  static thread_local CallbackSlot* current_slot_;

  Runtime& runtime_;
  Doorbell& bell_;

  std::mutex mutex_;
  std::list<std::shared_ptr<Task>> unfinished_;
  std::vector<std::shared_ptr<Task>> running_;
  std::vector<std::unique_ptr<CallSequence>> deferred_frees_;
  std::thread::id only_freeing_thread_;
  int freeing_threads_ = 0;
  bool dormant_ = false;
  bool used_ = false;  // A task has been submitted since try_go_dormant last looked.

  std::mutex waiting_mutex_;
  WaitingThread* waiting_threads_ = nullptr;

  std::atomic<std::uint64_t> version_ = 0;  // Changes with running_.
  std::atomic<std::uint64_t> activations_ = 0;
  std::atomic<std::uint64_t> moves_ = 0;
  std::atomic<int> parked_tasks_ = 0;
  std::atomic<std::uint64_t> inspections_ = 0;
  std::atomic<int> drivers_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::atomic<bool> has_deferred_frees_ = false;
  std::atomic<bool> urgent_ = false;
  std::atomic<bool> failure_ = false;

  Pool pool_;  // Last, so that its threads end first.
};

}  // namespace stretto::detail
