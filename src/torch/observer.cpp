#include "torch/observer.h"

#include <utility>

#include "torch/backward.h"
#include "torch/sites.h"

namespace stretto::adapter {

Observer::Observer(std::shared_ptr<CallEnds> ends, const std::string& id,
                   detail::watch::ChannelInfo info)
    : ends_(std::move(ends)),
      works_{.is_stream_ordered = info.is_stream_ordered},
      group_(log().add_group(id, std::move(info))) {}

void Observer::retire() {
  if (!fork_.in_child()) log().retire_group(group_);
}

std::optional<Observer::Announced> Observer::announce(detail::watch::Announcement call,
                                                      std::optional<c10::Stream> stream) {
  const CallOrigin origin = origin_of_call();
  call.site = origin.site;
  call.thread = origin.thread;
  call.stream = stream ? stream->hash() : pthread_self();
  if (!call.is_in_progress) call.is_in_progress = track_statement();
  Announced announced = {
      {.is_transfer = is_transfer(call.signature.op), .is_on_device = call.is_on_device},
      origin.issuer,
      call.is_blocking};
  announced.call.handle = log().announce(group_, std::move(call));
  if (!announced.call.handle) return std::nullopt;
  return announced;
}

void Observer::observe(const Announced& call, const c10::intrusive_ptr<c10d::Work>& work) {
  ends_->observe(call.call, work, works_);
  if (call.is_blocking || !work || current_backward() < 0) return;
  const auto on_begin = [ends = ends_, handle = call.call.handle,
                         is_ddp = call.issuer == detail::Issuer::kDdp] {
    if (is_ddp) ends->log().note_wait_of_issuer(handle);
  };
  expect_wait_at_end_of_backward(
      {detail::WaitingThreads::Calls::kWatched, on_begin,
       [ends = ends_, handle = call.call.handle] { return ends->log().is_running(handle); }});
}

}  // namespace stretto::adapter
