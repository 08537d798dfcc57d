#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "watch/call_log.h"

namespace stretto::adapter {

// Tells the CallLog when watched calls end. A Work holds its tensors, so it is not kept: a callback
// on one of its futures reports the end. Only a call on the CPU that has no such future is polled,
// and its Work is kept until it has ended. A device is never asked, since that could break a
// capture.
class CallEnds {
 public:
  // What a backend's works have turned out to lack. Finding that out costs an exception.
  struct Backend {
    bool is_stream_ordered = false;
    // These two are indexed by whether the call is a send or a receive.
    std::array<std::atomic<bool>, 2> lacks_result = {};
    std::array<std::atomic<bool>, 2> lacks_future = {};
    std::atomic<bool> lacks_timeout = false;
  };

  struct Call {
    detail::watch::CallLog::CallHandle handle = {};
    detail::Duration timeout = {};  // Zero means that of its Work.
    bool is_transfer = false;
    bool is_on_device = false;
  };

  // Call it before anything but `poll`.
  void set_log(std::shared_ptr<detail::watch::CallLog> log) { log_ = std::move(log); }
  detail::watch::CallLog& log() const { return *log_; }

  // The backend has taken the call. `work` may be null.
  void observe(const Call& call, const c10::intrusive_ptr<c10d::Work>& work, Backend& backend);
  void poll();
  void drop_works();

 private:
  struct Polled {
    detail::watch::CallLog::CallHandle call;
    c10::intrusive_ptr<c10d::Work> work;
  };

  std::shared_ptr<detail::watch::CallLog> log_;
  std::mutex mutex_;  // No Work is used or dropped under it, since one in Python takes the GIL.
  std::deque<Polled> polled_;
};

}  // namespace stretto::adapter
