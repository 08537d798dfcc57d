#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "call/call.h"
#include "sched/state_machine.h"
#include "sched/task_queue.h"

namespace stretto::detail {

class Runtime;

enum class TaskKind : std::uint8_t {
  kCollective,
  kTransfer,      // Holds its queue only until it has started.
  kCallbackTurn,  // Keeps a callback's place in a queue.
  kLocal,         // Host work or an event.
};

constexpr TaskKind kind_of(Op op) {
  return is_transfer(op) ? TaskKind::kTransfer : TaskKind::kCollective;
}

struct Submission {
  TaskKind kind = TaskKind::kLocal;
  std::shared_ptr<TaskQueue> queue = {};  // Null starts it at once.
  const std::string* stream = nullptr;
  const void* owner = nullptr;  // For Scheduler::drain.
  std::unique_ptr<CallSequence> call_sequence = {};
  std::unique_ptr<StateMachine> state_machine = {};
  bool needs_engine_threads = false;  // See SpinPolicy::of_caller.
  // In a deadlock, the other calls of the cycle fail first, so that this one may still succeed.
  bool fails_last = false;
};

// A StateMachine that the scheduler runs, and the handle through which callers wait for it. A
// finished task also serves as an event.
class STRETTO_API Task : public std::enable_shared_from_this<Task> {
 public:
  Task(Runtime& runtime, Submission submission)
      : runtime_(runtime),
        parts_(std::move(submission)),
        state_machine_(parts_.state_machine.get()),
        entry_(parts_.call_sequence ? parts_.call_sequence->entry : 0) {}

  bool done() const { return done_.load(); }

  TaskKind kind() const { return parts_.kind; }
  bool needs_engine_threads() const { return parts_.needs_engine_threads; }

  // As done, for a program that polls instead of waiting.
  bool poll() {
    polled_.store(true, std::memory_order_relaxed);
    return done();
  }

  // These two may be called only once the task is done.
  const std::optional<Error>& error() const { return error_; }
  int source() const { return source_; }

  // Throws the task's error. After `limit` it throws kTimeout, and the task goes on.
  void wait(Duration limit = kForever);

  // Tells the record that the program has begun to wait for it. `wait` does so too.
  void note_wait();

  // Has `callback`, which must not throw, run on the pool when the task is done, on the calling
  // thread's stream; false if it is done already. With `keeps_order`, calls that it issues on the
  // task's queue are ordered as if it issued them now, which makes the order the same on every
  // rank.
  bool on_done(std::function<void()> callback, bool keeps_order = false);
  // The same for a callback that only takes note: the task does not count as awaited for it, so an
  // idle receive still has no timeout.
  bool observe(std::function<void()> callback);

  // Drivers skip a parked task. See StateMachine::offer_parking.
  void park();
  void unpark();

 private:
  friend class Scheduler;

  Interest interest() const {
    if (interest_.load() > 0) return Interest::kAwaited;
    return polled_.load() ? Interest::kPolled : Interest::kNone;
  }

  Runtime& runtime_;
  Submission parts_;
  StateMachine* state_machine_;       // It may be on a blocked caller's stack.
  std::atomic<std::uint64_t> entry_;  // Call::entry, until the task has been waited for.

  std::atomic<bool> claimed_ = false;  // Set by the thread that is using the state machine.
  std::atomic<bool> done_ = false;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> polled_ = false;
  std::atomic<int> interest_ = 0;     // Threads that wait for it, plus its callbacks.
  std::atomic<int> waiters_ = 0;      // Threads inside `wait`, with or without a limit.
  std::atomic<bool> parked_ = false;  // Changed only under the scheduler's mutex.
  std::atomic<std::uint64_t> steps_ = 0;
  std::optional<Error> error_;
  int source_ = -1;

  // Guarded by the scheduler's mutex.
  std::list<std::shared_ptr<Task>>::iterator position_;
  std::uint64_t index_ = 0;
  bool queued_ = false;
  bool holds_queue_ = false;
  bool was_cancelled_in_queue_ = false;
  std::optional<Error> cancel_cause_;
  std::vector<std::function<void()>> callbacks_;
};

}  // namespace stretto::detail
