#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "call/streams.h"
#include "sched/backoff.h"
#include "sched/communicator.h"
#include "sched/language_hooks.h"
#include "sched/progress.h"
#include "sched/scheduler.h"
#include "sched/status_page.h"
#include "shm/endpoint.h"

namespace stretto::detail {

// All that a process's groups share. A program has one; tests make one for each rank, and run the
// ranks as threads. It outlives its groups.
class Runtime {
 public:
  explicit Runtime(std::shared_ptr<ProcessTable> process_table = std::make_shared<ProcessTable>());

  ShmEndpoint& endpoint() { return endpoint_; }
  Scheduler& scheduler() { return scheduler_; }
  StatusPage& status_page() { return status_page_; }
  Record& record() { return record_; }
  Doorbell& doorbell() { return endpoint_.self()->doorbell(); }
  std::uint64_t id() const { return endpoint_.address().id; }

  LanguageHooks& hooks() { return *hooks_.load(); }
  // It must outlive the runtime.
  void set_hooks(LanguageHooks& program) { hooks_.store(&program); }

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

  // The worst among the live groups.
  Oversubscription oversubscription() const {
    return oversubscription_.load(std::memory_order_relaxed);
  }
  void count_group(Oversubscription oversubscription, int change);

  void enrol(const std::shared_ptr<Communicator>& group);
  // `tell` hears what expect_end does, and once more, with `now`, when all groups are closed.
  void on_end(std::function<void(ExitState end, bool now)> tell);

  // Says how the process will have ended if it now vanishes.
  void expect_end(ExitState end);

  // For the end of the process: lets work in flight finish if it can, then closes every group.
  void leave(ExitState end);

  // Releases the ranges once `unused` says that no peer can touch them.
  void retire(std::vector<Range> ranges, std::function<bool()> unused);
  void release_retired();

  void set_last_error(const std::string& message);
  // The flag that lets one waiting thread at a time publish what it awaits.
  std::atomic<bool>& publishing() { return publishing_; }
  std::string suspected_cycle();
  void set_suspected_cycle(const std::string& cycle);

 private:
  struct Retired {
    std::vector<Range> ranges;
    std::function<bool()> unused;
  };

  [[noreturn]] static void throw_forked();
  void tell_of_end(ExitState end, bool now);

  ForkGuard fork_;
  ShmEndpoint endpoint_;
  StatusPage& status_page_;
  Record record_{status_page_.record};
  LanguageHooks default_hooks_;
  std::atomic<LanguageHooks*> hooks_ = &default_hooks_;
  std::atomic<Oversubscription> oversubscription_ = Oversubscription::kNone;
  std::atomic<bool> publishing_ = false;

  std::mutex mutex_;
  std::map<StreamId, std::shared_ptr<TaskQueue>> queues_;
  std::array<int, 3> groups_by_oversubscription_{};
  std::vector<std::weak_ptr<Communicator>> groups_;
  std::vector<std::function<void(ExitState, bool)>> told_of_end_;
  std::vector<Retired> retired_;
  std::string suspected_cycle_;

  Scheduler scheduler_{*this, doorbell()};
  ProgressThread progress_{*this};
};

}  // namespace stretto::detail
