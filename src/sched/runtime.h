#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/machine.h"
#include "call/streams.h"
#include "sched/backoff.h"
#include "sched/exit_hook.h"
#include "sched/language_hooks.h"
#include "sched/progress.h"
#include "sched/scheduler.h"
#include "shm/endpoint.h"
#include "status/status_page.h"

namespace stretto::detail {

// All that a process's groups share. A program has one; tests make one for each rank, and run the
// ranks as threads. It outlives its groups.
class Runtime {
 public:
  explicit Runtime(std::shared_ptr<ProcessTable> process_table = std::make_shared<ProcessTable>());
  ~Runtime();

  ShmEndpoint& endpoint() { return endpoint_; }
  Scheduler& scheduler() { return scheduler_; }
  ProcessStatus& status() { return status_; }
  Record& record() { return status_.record(); }
  Doorbell& doorbell() { return endpoint_.self()->doorbell(); }

  LanguageHooks& hooks() { return *hooks_.load(); }
  // The hooks must outlive the runtime.
  void set_hooks(LanguageHooks& hooks) { hooks_.store(&hooks); }

  // Lets the program run its signal handlers, which may throw. Waiting callers do so every tick.
  void check_interrupt();
  // Whether the calling thread is inside such a handler, and so has interrupted a wait of its own.
  static bool in_signal_handler();

  bool in_forked_child() const { return fork_.in_child(); }
  void check_not_forked() const {
    if (in_forked_child()) throw_forked();
  }

  // In a forked child the memory and the peers are still the parent's, so there it never deletes.
  template <class T>
  std::shared_ptr<T> owning(T* object) {
    return {object, [fork = fork_](T* self) {
              if (!fork.in_child()) delete self;
            }};
  }

  std::shared_ptr<TaskQueue> queue_of(StreamId stream);

  // The worst oversubscription among the live groups.
  Oversubscription oversubscription() const {
    return oversubscription_.load(std::memory_order_relaxed);
  }
  void count_group(Oversubscription oversubscription, int change);

  // What the set-ups of this process's groups have measured so far.
  KnownCrossovers crossovers();
  void keep_crossovers(std::size_t group_size, const Crossovers& measured);

  // The hook is skipped if it has been destroyed by the time of the exit.
  void add_exit_hook(const std::shared_ptr<ExitHook>& hook);
  // Lets work in flight finish if it can, tells the peers, and closes every group. Python calls it
  // with kExiting before the interpreter is torn down. Only the first call does anything.
  void begin_exit(ExitState state);
  // Calls begin_exit, tells the peers the exit status, and disconnects from them.
  void finish_exit(ExitState state);

  // Releases the ranges once `unused` says that no peer can touch them.
  void retire(std::vector<Range> ranges, std::function<bool()> unused);
  void release_retired();

 private:
  struct Retired {
    std::vector<Range> ranges;
    std::function<bool()> unused;
  };

  [[noreturn]] static void throw_forked();
  void run_exit_hooks(ExitStage stage, ExitState state);

  ForkGuard fork_;
  ShmEndpoint endpoint_;
  ProcessStatus status_{endpoint_};
  LanguageHooks default_hooks_;
  std::atomic<LanguageHooks*> hooks_ = &default_hooks_;
  std::atomic<Oversubscription> oversubscription_ = Oversubscription::kNone;
  std::atomic<bool> exiting_ = false;

  std::mutex mutex_;
  std::map<StreamId, std::shared_ptr<TaskQueue>> queues_;
  std::array<int, 3> groups_by_oversubscription_{};
  std::vector<std::weak_ptr<ExitHook>> exit_hooks_;
  std::vector<Retired> retired_;
  KnownCrossovers crossovers_;

  Scheduler scheduler_{*this, doorbell()};
  ProgressThread progress_{*this};

  // Keeps the hooks alive from begin_exit on, while Python destroys the groups that own them.
  std::vector<std::shared_ptr<ExitHook>> running_exit_hooks_;
};

}  // namespace stretto::detail
