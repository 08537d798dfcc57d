#pragma once

#include "base/errors.h"
#include "cuda/detached.h"
#include "cuda/device_group.h"
#include "cuda/watchdog.h"
#include "sched/runtime.h"

namespace stretto::detail::cuda {

// What a group and its works share.
struct Context final : ExitHook {
  Context(std::shared_ptr<Communicator> control_group, std::shared_ptr<Device> device)
      : control_group(std::move(control_group)),
        device(std::move(device)),
        runtime(this->control_group->runtime()),
        watchdog(*this->control_group, this->device) {}

  void on_exit(ExitStage stage, ExitState /*state*/) override {
    try {
      if (stage == ExitStage::kDrain) watchdog.drain([] {});
      if (stage == ExitStage::kClose) watchdog.stop();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the process ends either way.
    }
  }

  void check() const {
    runtime.check_not_forked();
    if (const auto failure = control_group->failure()) throw failure->error();
  }

  // A rank that dies meanwhile would leave NCCL waiting for ever. The watchdog sees that, and the
  // time.
  std::shared_ptr<NcclGroup> connect(const Nccl::Id& id, int rank, int size) {
    const auto made = std::make_shared<std::shared_ptr<NcclGroup>>();
    run_detached(
        [=, device = device] {
          device->with_nccl(
              [&](const Nccl& nccl) { *made = std::make_shared<NcclGroup>(nccl, id, rank, size); });
        },
        [&] {
          check();
          runtime.hooks().check_interrupt();
          return true;
        });
    return watchdog.adopt(*made);
  }

  std::shared_ptr<Communicator> control_group;
  std::shared_ptr<Device> device;
  Runtime& runtime;
  Watchdog watchdog;
};

class InflightWork final : public DeviceWork {
 public:
  explicit InflightWork(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  void order(StreamHandle stream) override {
    if (launch) launch->wait();
    std::unique_lock lock(op_in_flight->mutex);
    const Device::Event event = op_in_flight->end;
    lock.unlock();
    if (event) context_->device->wait(stream, event);
    context_->check();
  }

  void wait(StreamHandle stream) override {
    op_in_flight->header->note_wait();
    // A receive's header then counts as awaited, so that a sender who never comes is named.
    if (op_in_flight->header->kind() == TaskKind::kTransfer) op_in_flight->header->on_done([] {});
    order(stream);
    std::shared_ptr<const void> owner;  // Dropped after the lock is gone.
    const std::scoped_lock lock(op_in_flight->mutex);
    owner.swap(op_in_flight->owner);
  }

  bool is_done() override {
    return op_in_flight->completed.load() || context_->control_group->failure();
  }
  std::optional<Error> failure() const override {
    const auto failure = context_->control_group->failure();
    return failure ? std::optional(failure->error()) : std::nullopt;
  }
  bool added_residual() const override { return fused; }

  std::shared_ptr<InflightOp> op_in_flight = std::make_shared<InflightOp>();
  std::shared_ptr<Task> launch;  // If that had to be put off.
  bool fused = false;

 private:
  std::shared_ptr<Context> context_;
};

inline void refuse_capture(const InflightOp& op_in_flight) {
  if (op_in_flight.captured)
    throw Error(ErrorKind::kAborted,
                cat(op_in_flight.text, " must run once on its stream before a graph captures it"));
}

}  // namespace stretto::detail::cuda
