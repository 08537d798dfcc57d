#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "stretto/error.h"

namespace stretto::detail {

class Task;

// A local queue whose members run one at a time, in order: a named stream, or a group's calls
// without one.
//
// A blocking call on an idle lane takes it with one exchange and never meets the engine's mutex.
// Whoever queues a task raises `detours` and then tries to take the lane for the first in the
// queue; whoever leaves frees the lane and then looks at `detours`. All four accesses are seq_cst,
// so at least one of the two starts the task, and the mutex lets only one do so.
class Lane {
 public:
  // Nothing is running or queued, and no error is waiting to be passed on.
  bool idle() const { return detours_.load() == 0 && !busy_.load(); }
  bool try_enter() { return detours_.load() == 0 && !busy_.exchange(true); }

 private:
  friend class Engine;

  std::atomic<bool> busy_ = false;
  std::atomic<std::uint32_t> detours_ = 0;  // Queued tasks, plus one while tainted.

  // The rest is guarded by the engine's mutex.
  std::deque<std::shared_ptr<Task>> queue_;
  std::uint64_t issued_ = 0;
  // For the lane of a callback's own calls: the lane that those were meant for.
  std::shared_ptr<Lane> stands_for_;

  // Local tasks issued before a wait reported this error are skipped. Once one has failed or been
  // skipped the lane is tainted, and calls fail too, because their input cannot be trusted.
  std::optional<Error> error_;
  std::uint64_t reported_at_ = 0;
  bool tainted_ = false;
};

}  // namespace stretto::detail
