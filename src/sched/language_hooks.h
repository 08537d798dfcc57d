#pragma once

#include <pthread.h>

#include <cstdint>
#include <string>
#include <vector>

#include "call/site.h"
#include "status/thread_state.h"
#include "stretto/export.h"

namespace stretto::detail {

// The threads of the program that are known to wait for unfinished calls.
struct WaitingThreads {
  // Whose calls they are: Stretto's own, or those that the watcher observes on other backends.
  enum class Calls : std::uint8_t { kOwn, kWatched };

  Calls calls = Calls::kOwn;
  std::vector<pthread_t> without_limit = {};
  bool any_with_limit = false;
};

struct ThreadExamination {
  ThreadState state = ThreadState::kRunning;
  // The CPU time, in nanoseconds, of the threads that count as blocked because they wait for a
  // lock.
  std::int64_t time_of_sleepers = 0;
};

// What the runtime needs to know about the program that it serves. These are the answers for C++;
// the PyTorch adapter has Python's.
class STRETTO_API LanguageHooks {
 public:
  virtual ~LanguageHooks() = default;

  // Called every tick by a waiting caller. Throws to end the wait.
  virtual void check_interrupt() {}

  // Called every tick by the progress thread. True once, when an interrupt cannot reach the program
  // because it waits outside Stretto, presumably for a future of ours.
  virtual bool has_undelivered_interrupt() { return false; }

  // The site of the calling thread, for a call that has not been given one.
  virtual Site current_site() { return {}; }

  // Whether any thread could still make a call. It runs on the pool, and may block.
  virtual ThreadExamination examine_threads(const WaitingThreads& waiting);

  // The stacks of the program's threads, with "\n    " before each line, or nothing if they cannot
  // be read. Any thread may call it, and it must not wait for the program.
  virtual std::string describe_stacks() { return ""; }
};

}  // namespace stretto::detail
