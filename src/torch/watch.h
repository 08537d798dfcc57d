#pragma once

// STRETTO_WATCH: the process's watcher, and the hooks through which it sees other backends' calls.

#include <chrono>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "torch/call_ends.h"
#include "watch/call_log.h"

namespace stretto::adapter {

struct WatchedWorld {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int size = 0;
  std::chrono::milliseconds timeout{};
  std::string bundled_ucx;
  bool aborts = false;
};

// One of a group's backends.
struct WatchedBackend {
  std::vector<c10::Device> devices;  // Only their types count.
  detail::watch::ChannelInfo info;
};

// None of these may be called with the GIL. start_watching ends any earlier watch, and does not
// wait for the other ranks.
void start_watching(WatchedWorld world);
// These two call Watcher::leave. The first tells the peers that this rank has left. The second
// does so for every DeviceWatch too, and the peers then learn how the process ends.
void stop_watching();
void finish_watching_before_exit(bool has_succeeded);
// Gloo ends the process through std::terminate when sizes differ, and so does NCCL's watchdog. From
// now on, the watchers report first.
void report_before_termination();
void watch_group(c10d::ProcessGroup& group, const std::string& id,
                 const std::vector<WatchedBackend>& backends);

// Tells the watcher that the calling thread waits for a work. It does nothing unless that is
// watched.
class WatchedWait {
 public:
  WatchedWait(const c10d::Work* work, bool has_limit);
  void end(bool succeeded) const;

 private:
  std::shared_ptr<detail::watch::CallLog> log_;
  detail::watch::CallLog::CallHandle call_;
  bool has_limit_;
};

// For watch_hooks.cpp.
void add_watch_hooks(c10d::ProcessGroup& group, const std::string& id,
                     const std::vector<WatchedBackend>& backends,
                     const std::shared_ptr<CallEnds>& ends);

}  // namespace stretto::adapter
