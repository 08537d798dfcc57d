#pragma once

#include <c10/core/Stream.h>

#include <memory>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "base/system.h"
#include "torch/call_ends.h"
#include "watch/announcement.h"

namespace stretto::adapter {

// Shows a watcher the calls that one backend carries for one group. The hooks of STRETTO_WATCH and
// the Forwarder both go through it.
class Observer {
 public:
  // `id` is the same on all ranks of the group, and differs between the groups that exist at a
  // time.
  Observer(std::shared_ptr<CallEnds> ends, const std::string& id, detail::watch::ChannelInfo info);
  ~Observer() { retire(); }
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  struct Announced {
    CallEnds::Call call;
    detail::Issuer issuer;
    bool is_blocking;
  };

  // The calling thread is about to give the backend this call, on that stream of a device if it has
  // one. There is no result for a call that the backend is sure to refuse.
  std::optional<Announced> announce(detail::watch::Announcement call,
                                    std::optional<c10::Stream> stream);
  // The backend has taken the call. `work` may be null.
  void observe(const Announced& call, const c10::intrusive_ptr<c10d::Work>& work);
  // A call has gone into a graph, and is not announced.
  void note_captured_call() { log().note_captured_call(group_); }

  // See CallLog::retire_group.
  void retire();

  std::string first_failed_call() { return log().first_failed_call(group_); }
  detail::watch::CallLog& log() const { return ends_->log(); }

 private:
  std::shared_ptr<CallEnds> ends_;
  CallEnds::Backend works_;
  detail::watch::CallLog::GroupHandle group_;
  detail::ForkGuard fork_;
};

}  // namespace stretto::adapter
