#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "runtime/call.h"
#include "runtime/lane.h"
#include "runtime/operation.h"

namespace stretto::detail {

class Runtime;

enum class TaskKind : std::uint8_t {
  kCollective,
  kTransfer,  // Holds its lane only until it has started.
  kLocal,     // Host work or an event.
};

struct Submission {
  TaskKind kind = TaskKind::kLocal;
  std::shared_ptr<Lane> lane = {};  // Null starts it at once.
  const std::string* stream = nullptr;
  const void* owner = nullptr;  // For Engine::drain.
  std::unique_ptr<Job> job = {};
  std::unique_ptr<Operation> operation = {};
};

// An operation that the engine runs. A finished task also serves as an event.
class STRETTO_API Task : public std::enable_shared_from_this<Task> {
 public:
  Task(Runtime& runtime, Submission submission)
      : runtime_(runtime), parts_(std::move(submission)) {}

  bool done() const { return done_.load(); }

  // As done, for a program that polls instead of waiting.
  bool poll() {
    polled_.store(true, std::memory_order_relaxed);
    return done();
  }

  // Both only once it is done.
  const std::optional<Error>& error() const { return error_; }
  int source() const { return source_; }

  // Throws the task's error. After `limit` it throws kTimeout, and the task goes on.
  void wait(Duration limit = kForever);

  // Has `callback` run on the pool when the task is done; false if it is done already. Calls that
  // the callback issues on the task's lane come right after the task, ahead of those that are
  // queued, so that their order is the same on every rank. It must not throw.
  bool on_done(std::function<void()> callback);

 private:
  friend class Engine;

  Interest interest() const {
    if (interest_.load() > 0) return Interest::kAwaited;
    return polled_.load() ? Interest::kPolled : Interest::kNone;
  }

  Runtime& runtime_;
  Submission parts_;

  std::atomic<bool> claimed_ = false;  // By the thread that is using the operation.
  std::atomic<bool> done_ = false;
  std::atomic<bool> doomed_ = false;
  std::atomic<bool> polled_ = false;
  std::atomic<int> interest_ = 0;  // Threads that wait for it, plus its callback.
  std::atomic<std::uint64_t> steps_ = 0;
  std::optional<Error> error_;
  int source_ = -1;

  // Guarded by the engine's mutex.
  std::list<std::shared_ptr<Task>>::iterator place_;
  std::uint64_t index_ = 0;
  bool queued_ = false;
  bool holds_lane_ = false;
  std::optional<Error> doom_;
  std::function<void()> callback_;
};

}  // namespace stretto::detail
