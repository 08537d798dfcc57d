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
// A blocking call on an idle queue takes it with one exchange and never meets the scheduler's
// mutex. Whoever queues a task raises `slow_path_count_` and then tries to start the first waiting
// task; whoever leaves frees the queue and then looks at that count. All four accesses are seq_cst,
// so at least one of the two starts that task, and the mutex lets only one do so.
class TaskQueue {
 public:
  // Whether nothing is running or queued, and no error is waiting to be passed on.
  bool idle() const { return slow_path_count_.load() == 0 && !busy_.load(); }
  bool may_have_waiting_tasks() const { return slow_path_count_.load() != 0; }
  bool try_enter() { return slow_path_count_.load() == 0 && !busy_.exchange(true); }

 private:
  friend class Scheduler;

  std::atomic<bool> busy_ = false;
  std::atomic<std::uint32_t> slow_path_count_ = 0;  // Queued tasks, plus one while tainted.

  // The rest is guarded by the scheduler's mutex.
  std::deque<std::shared_ptr<Task>> waiting_;
  std::uint64_t issued_ = 0;
  // Tasks that were cancelled while they waited here, and have not ended. No other starts
  // meanwhile, because it could take the cancelled call's place among the peers before the group
  // has failed.
  int cancellations_ = 0;
  // For the queue of a callback's own calls: the queue that those were meant for.
  std::shared_ptr<TaskQueue> outer_queue_;

  // Host work and events (TaskKind::kLocal) are skipped if they were issued before a wait reported
  // this error. Once one of them has failed or been skipped, `tainted_` is set, and the
  // communication calls issued before that wait fail too, because their input cannot be trusted.
  std::optional<Error> error_;
  std::uint64_t reported_at_ = 0;
  bool tainted_ = false;
};

}  // namespace stretto::detail
