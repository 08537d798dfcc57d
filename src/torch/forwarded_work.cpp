#include "torch/forwarded_work.h"

#include <utility>

#include "torch/device_streams.h"
#include "torch/errors.h"
#include "torch/releases.h"

namespace stretto::adapter {

ForwardedWork::ForwardedWork(std::shared_ptr<ForwardedGroup> group,
                             c10::intrusive_ptr<c10d::Work> inner, ForwardedCalls calls)
    : Work(group->communicator().rank(), inner ? inner->retrieveOpType() : c10d::OpType::UNKNOWN),
      group_(std::move(group)),
      inner_(std::move(inner)),
      calls_(std::move(calls)),
      is_packed_(calls_.packed.has_outputs_to_unpack()) {
  if (inner_ && !is_packed_) calls_.packed = {};  // The inner work decides when to let go of them.
}

c10d::Work& ForwardedWork::inner() const {
  TORCH_CHECK(inner_, "this work stands for no call that is in flight");
  return *inner_;
}

// A wait with a limit ends by itself, and one on another stream does not hold up the calls' own.
// Neither can be part of a deadlock that the watcher could prove.
bool ForwardedWork::wait_for_inner(std::chrono::milliseconds timeout) {
  const auto observer = group_->parts().observer;
  const bool is_on_own_stream =
      !calls_.stream || calls_.stream == current_stream_of(calls_.stream->device());
  if (timeout == kNoTimeout && is_on_own_stream) {
    for (const auto& each : calls_.announced) observer->log().note_wait(each.call.handle);
  }
  const auto note_end = [&](bool succeeded) {
    for (const auto& each : calls_.announced)
      observer->log().note_wait_over(each.call.handle, succeeded);
  };
  try {
    if (!group_->inside_inner([&] { return inner_->wait(timeout); })) return false;
  } catch (const std::exception& error) {
    note_end(false);
    group_->fail_after(error);
  }
  note_end(true);
  return true;
}

// The first wait unpacks. A later one may be on another stream, which must wait for that.
void ForwardedWork::unpack() {
  const auto stream = calls_.stream ? current_stream_of(calls_.stream->device()) : std::nullopt;
  std::call_once(unpacked_, [&] {
    calls_.packed.unpack();
    if (stream) end_of_unpacking_ = event_after(*stream);
  });
  if (stream && end_of_unpacking_) end_of_unpacking_->block(*stream);
}

bool ForwardedWork::wait(std::chrono::milliseconds timeout) {
  return guarded([&] {
    group_->check();
    const bool has_ended = !inner_ || wait_for_inner(timeout);
    group_->check();
    if (!has_ended) return false;
    if (is_packed_) unpack();
    if (calls_.after_wait) calls_.after_wait();
    Work::synchronize();
    return true;
  });
}

void ForwardedWork::blockCurrentStream() {
  if (inner_ && !is_packed_) return inner_->blockCurrentStream();
  wait(kNoTimeout);
}

bool ForwardedWork::isCompleted() {
  if (group_->notice_failure()) return true;
  if (inner_ && !inner_->isCompleted()) return false;
  return !is_packed_ || wait(kNoTimeout);
}

std::exception_ptr ForwardedWork::exception() const {
  if (const auto failure = group_->notice_failure()) return to_torch(failure->error());
  return inner_ ? inner_->exception() : nullptr;
}

std::vector<at::Tensor> ForwardedWork::result() {
  return inner_ && !is_packed_ ? inner_->result() : calls_.packed.outputs();
}

c10::intrusive_ptr<c10::ivalue::Future> ForwardedWork::getFuture() {
  if (inner_ && !is_packed_) return inner_->getFuture();
  wait(kNoTimeout);
  return future_after(calls_.stream ? current_stream_of(calls_.stream->device()) : std::nullopt,
                      calls_.packed.outputs());
}

std::chrono::milliseconds ForwardedWork::getTimeout() const {
  return std::chrono::duration_cast<std::chrono::milliseconds>(group_->communicator().timeout());
}

bool ForwardedWork::hasFutureResult() const { return inner_ && may_have_future_result(*inner_); }

}  // namespace stretto::adapter
