#pragma once

#include "base/errors.h"
#include "cuda/aside.h"
#include "cuda/device_group.h"
#include "cuda/watch.h"
#include "runtime/runtime.h"

namespace stretto::detail::cuda {

// What a group and its works share.
struct Context {
  Context(std::shared_ptr<Communicator> headers, std::shared_ptr<Device> device)
      : headers(std::move(headers)),
        device(std::move(device)),
        runtime(*this->headers->whole().runtime),
        watch(*this->headers, this->device) {}

  void check() const {
    runtime.check_not_forked();
    if (const auto failure = headers->failure()) throw Error(*failure);
  }

  // A rank that dies meanwhile would leave NCCL waiting for ever. The watch sees that, and the
  // time.
  std::shared_ptr<NcclGroup> connect(const Nccl::Id& id, int rank, int size) {
    const auto made = std::make_shared<std::shared_ptr<NcclGroup>>();
    run_aside(
        [=, device = device] {
          device->with_nccl(
              [&](const Nccl& nccl) { *made = std::make_shared<NcclGroup>(nccl, id, rank, size); });
        },
        [&] {
          check();
          runtime.program().check_interrupt();
          return true;
        });
    return watch.adopt(*made);
  }

  std::shared_ptr<Communicator> headers;
  std::shared_ptr<Device> device;
  Runtime& runtime;
  Watch watch;
};

class FlightWork final : public DeviceWork {
 public:
  explicit FlightWork(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  void order(StreamHandle stream) override {
    if (launch) launch->wait();
    std::unique_lock lock(flight->mutex);
    const Device::Event event = flight->end;
    lock.unlock();
    if (event) context_->device->wait(stream, event);
    context_->check();
  }

  void wait(StreamHandle stream) override {
    flight->header->note_wait();
    // A receive's header then counts as awaited, so that a sender who never comes is named.
    if (flight->header->kind() == TaskKind::kTransfer) flight->header->on_done([] {});
    order(stream);
    std::shared_ptr<const void> owner;  // Dropped after the lock is gone.
    const std::scoped_lock lock(flight->mutex);
    owner.swap(flight->owner);
  }

  bool is_done() override { return flight->landed.load() || context_->headers->failure(); }
  std::optional<Error> failure() const override { return context_->headers->failure(); }
  bool added_residual() const override { return fused; }

  std::shared_ptr<Flight> flight = std::make_shared<Flight>();
  std::shared_ptr<Task> launch;  // If that had to be put off.
  bool fused = false;

 private:
  std::shared_ptr<Context> context_;
};

inline void refuse_capture(const Flight& flight) {
  if (flight.captured)
    throw Error(ErrorKind::kAborted,
                cat(flight.text, " must run once on its stream before a graph captures it"));
}

}  // namespace stretto::detail::cuda
