// How a forwarded call is announced, started and coalesced.
#include <utility>

#include "torch/errors.h"
#include "torch/forwarder.h"

namespace stretto::adapter {

Forwarder::Handle Forwarder::forward(Outgoing& call,
                                     const std::function<Handle(c10d::Backend&)>& start) {
  return launch(call, [&] { return start(prepare_inner(call)); });
}

// Nothing can interrupt NCCL while it connects. So before the first collective the ranks meet on
// the host, where a rank that is lost or elsewhere gives an ordinary error. They also learn there
// whether any has needed its inner backend earlier, and so has one that connects lazily. All ranks
// must have the same kind.
c10d::Backend& Forwarder::prepare_inner(const Outgoing& call) {
  const bool is_collective = !is_transfer(call.announcement.signature.op);
  if (is_collective && !device_.has_index() && !has_begun_a_collective_.exchange(true)) {
    const std::uint64_t earlier =
        start_sum(group_->communicator(), "connect", inner_if_made() ? 1 : 0)();
    inner_on(call.device, /*are_all_here=*/earlier == 0);
  }
  c10d::Backend& inner = inner_on(call.device);
  if (block_ && !block_->has_started_inner) {
    inner.startCoalescing();
    block_->has_started_inner = true;
  }
  return inner;
}

// Fails the group if the backend has failed. Its refusal of an argument leaves the group usable.
Forwarder::Handle Forwarder::call_inner(const std::function<Handle()>& start) {
  try {
    return group_->inside_inner(start);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    if (is_failure_of_backend(error) || group_->notice_failure()) group_->fail_after(error);
    throw;
  }
}

// The announcement comes first, because a first call may block while it connects.
Forwarder::Handle Forwarder::launch(Outgoing& call, const std::function<Handle()>& start) {
  return guarded([&]() -> Handle {
    group_->check_is_usable();
    const auto observer = observer_on(call.device);
    const detail::Op op = call.announcement.signature.op;
    ForwardedCalls calls = {.stream = current_stream_of(call.device)};
    std::optional<Observer::Announced> announced;
    const auto in_progress = std::make_shared<bool>();
    call.announcement.is_in_progress = [weak = std::weak_ptr(in_progress)] {
      return !weak.expired();
    };
    if (calls.stream && is_capturing(*calls.stream)) {
      observer->note_captured_call();
    } else {
      call.announcement.is_blocking = !call.mode.async && !block_;
      call.announcement.is_on_device = calls.stream.has_value();
      call.announcement.batch = block_ ? block_->number : 0;
      announced = observer->announce(std::move(call.announcement), calls.stream);
    }
    Handle work = call_inner(start);
    if (!is_transfer(op) && !call.bypasses_inner)
      device_of_inner_collectives_.store(call.device.index());

    ForwardedCalls& together = block_ ? block_->calls : calls;
    together.stream = calls.stream;
    together.packed.append(std::move(call.packed));
    together.after_wait = std::move(call.after_wait);
    if (announced) {
      announced->call.timeout = call.mode.timeout.count() > 0
                                    ? detail::limit_from(call.mode.timeout)
                                    : group_->communicator().timeout() + extra_timeout_.load();
      together.announced.push_back(*announced);
    }
    if (block_) {
      // The block's end may wait for peers, who must be able to see the call meanwhile.
      if (announced) {
        observer->log().note_issued(announced->call.handle, {detail::watch::CallState::kRunning});
      }
      return work;
    }
    for (const auto& each : calls.announced)
      observer->observe(each, call.bypasses_inner ? Handle() : work);
    return hand_out(work, std::move(calls), op != detail::Op::kRecv);
  });
}

// An output that went through a temporary is copied back at once, so that the next call on that
// tensor finds it there. That makes the current stream wait for the call. A receive may be posted
// long before its send, so it is copied back only at the program's wait.
Forwarder::Handle Forwarder::hand_out(const Handle& work, ForwardedCalls calls,
                                      bool unpacks_at_once) {
  const bool has_more_to_do = calls.packed.has_outputs_to_unpack() || calls.after_wait;
  if (!work && !has_more_to_do) return nullptr;
  const bool waits_now = !work || (unpacks_at_once && calls.packed.has_outputs_to_unpack());
  Handle wrapped = c10::make_intrusive<ForwardedWork>(group_, work, std::move(calls));
  if (waits_now) wrapped->wait();
  return wrapped;
}

bool Forwarder::supportsCoalescing() const {
  const auto inner = inner_if_made();
  return inner ? inner->supportsCoalescing() : !device_.is_cpu();
}

// The inner backend's block starts with the first call, which tells the device.
void Forwarder::startCoalescing() {
  TORCH_CHECK(!block_, "a coalescing block has already been started");
  block_ = {.number = ++blocks_};
}

Forwarder::Handle Forwarder::endCoalescing() {
  TORCH_CHECK(block_, "no coalescing block has been started");
  CoalescingBlock block = std::move(*block_);
  block_.reset();
  if (!block.has_started_inner) return nullptr;
  return guarded([&] {
    const Handle work = call_inner([&] { return inner().endCoalescing(); });
    for (const auto& each : block.calls.announced) group_->parts().observer->observe(each, work);
    return hand_out(work, std::move(block.calls), /*unpacks_at_once=*/false);
  });
}

}  // namespace stretto::adapter
