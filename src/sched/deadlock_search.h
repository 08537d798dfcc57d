#pragma once

#include <cstdint>
#include <optional>

#include "sched/scheduler.h"
#include "sched/thread_check.h"
#include "status/deadlock.h"

namespace stretto::detail {

class Runtime;

// The progress thread's search for deadlocks. While a task has a waiter or a callback and nothing
// moves, it feeds the blocked calls to the DeadlockDetector. It fails the awaited tasks if that
// finds a certain cycle, and prints any other cycle once.
class DeadlockSearch {
 public:
  explicit DeadlockSearch(Runtime& runtime);

  void on_tick(Scheduler::View& view, Clock::time_point now);

 private:
  void start_again(Clock::time_point now);
  void poll(Scheduler::View& view, Clock::time_point now);
  void report(const DeadlockDetector::Outcome& outcome, Clock::time_point now);

  Runtime& runtime_;
  DeadlockDetector detector_;
  ThreadCheck threads_;
  std::uint64_t moves_ = 0;
  Clock::time_point quiet_since_ = Clock::now();
  Clock::time_point next_poll_;
  bool is_suspicious_ = false;
  bool has_printed_ = false;
  std::optional<Clock::time_point> found_at_;
};

}  // namespace stretto::detail
