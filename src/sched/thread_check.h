#pragma once

#include <future>

#include "base/clock.h"
#include "sched/language_hooks.h"

namespace stretto::detail {

class Runtime;

// Runs LanguageHooks::examine_threads at intervals, on behalf of a thread that must not block. The
// work is done on the pool, since it may have to wait for Python's GIL.
//
// A thread that has just been woken still looks blocked, and threads that hand work to each other
// may always be caught like that. So kBlocked counts only when two examinations in a row, some time
// apart, have found it, and the sleeping threads have used no CPU time in between.
class ThreadCheck {
 public:
  explicit ThreadCheck(Runtime& runtime) : runtime_(runtime) {}

  // Starts an examination if one is due, and returns the latest result.
  ThreadState update(const WaitingThreads& waiting);
  ThreadState latest() const { return latest_; }
  // Forgets all results, also that of an examination which is under way.
  void reset();

 private:
  void take(const ThreadExamination& found);

  Runtime& runtime_;
  std::future<ThreadExamination> running_;
  bool is_outdated_ = false;
  Clock::time_point next_start_;
  ThreadExamination previous_;
  ThreadState latest_ = ThreadState::kRunning;
};

}  // namespace stretto::detail
