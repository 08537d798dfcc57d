#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "torch/backend.h"
#include "torch/device_streams.h"
#include "torch/device_watch.h"
#include "torch/forwarded_work.h"
#include "torch/kernel_calls.h"
#include "torch/releases.h"
#include "torch/watched_call.h"

namespace stretto::adapter {

// A group's backend for tensors on a device. It announces each call to a watcher, and passes it on
// to PyTorch's own backend for that device, the inner one. Only a small sum may go to Stretto's
// kernel instead. It shares its Communicator, and so its failure, with the host's Backend.
//
// Where PyTorch has an old and a new name for a method, this class overrides the old one, which
// works in every release.
class Forwarder final : public ForwarderBase<> {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;

  struct Request {
    c10::intrusive_ptr<adapter::Backend> host;
    c10::intrusive_ptr<c10d::Store> store;
    c10::Device device;  // It has an index if the group is bound to the device.
    // A bound group has its inner backend from the start. Any other makes it at its first call,
    // so that a program which stays on the CPU never starts the device.
    c10::intrusive_ptr<c10d::Backend> inner = {};
    c10::intrusive_ptr<Options> options = {};  // The program's, for the inner backend.
    std::shared_ptr<DeviceWatch> watch = {};   // That of the group which this one is made from.
  };

  // Without a watch it blocks until all ranks have come, and the caller must not hold the GIL.
  explicit Forwarder(Request request);
  ~Forwarder() override;
  Forwarder(const Forwarder&) = delete;
  Forwarder& operator=(const Forwarder&) = delete;

  const c10::intrusive_ptr<adapter::Backend>& host() const { return host_; }
  const std::shared_ptr<DeviceWatch>& watch() const { return watch_; }
  c10::intrusive_ptr<c10d::Backend> inner_if_made() const override { return group_->parts().inner; }

  // forwarder.cpp: the group.
  // NOLINTNEXTLINE(readability-const-return-type): PyTorch's signature.
  const std::string getBackendName() const override { return "stretto"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setGroupUid(const std::string& uid) override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override;
  void enableCollectivesTiming() override;
  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override;
  void waitForPendingWorks() override;
  void eagerConnectSingleDevice(at::Device device) override;
  bool supportsTensorAlloc(c10::DeviceIndex index) override;
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;
  std::shared_ptr<c10::Allocator> getMemAllocator() override { return inner().getMemAllocator(); }
  bool supportsSplitting() const override;
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override;
  // The result is a Backend for the host, to which stretto._recovery adds a new Forwarder.
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override {
    return host_->shrink(excluded, flags, options);
  }
  c10d::ErrorType getError() override { return host_->getError(); }
  // PyTorch calls these on a group's backends in any order. The host's Backend then calls the two
  // below, so that the device's side always ends first.
  void abort() override { host_->abort(); }
  void shutdown() override { host_->shutdown(); }
  void abort_device();
  void shut_down_device();

  // forwarder_calls.cpp: the calls.
  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override;
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Handle allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Handle allgather_coalesced(Lists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override;
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;
  Handle gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
  // NOLINTNEXTLINE: older releases have nothing to override.
  Handle gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options);
  Handle scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  Handle reduce_scatter(Tensors& outputs, Lists& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override;
  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Handle send(Tensors& tensors, int peer, int tag) override;
  Handle recv(Tensors& tensors, int peer, int tag) override;
  Handle recvAnysource(Tensors& tensors, int tag) override;
  Handle barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override {
    host_->monitoredBarrier(options, wait_all_ranks);
  }
  // A barrier that names no device, which PyTorch gives to the host's Backend.
  Handle barrier_of_group(const c10d::BarrierOptions& options);
  // See Backend::fused_all_reduce.
  void fused_all_reduce(const at::Tensor& input, const at::Tensor* residual, const at::Tensor& out);

  // forwarder_launch.cpp.
  bool supportsCoalescing() const override;
  void startCoalescing() override;
  Handle endCoalescing() override;

 private:
  // A call on its way to the inner backend.
  struct Outgoing {
    detail::watch::Announcement announcement;
    c10::Device device;
    CallMode mode;
    PackedTensors packed = {};
    std::function<void()> after_wait = {};
    bool bypasses_inner = false;  // `start` sets it if Stretto has served the call itself.
  };
  struct CoalescingBlock {
    std::uint64_t number = 0;
    bool has_started_inner = false;
    ForwardedCalls calls = {};
  };

  // forwarder.cpp.
  c10d::Backend& inner() override;
  c10d::Backend& inner_on(c10::Device device, bool are_all_here = false);
  c10d::Backend& adopt(const c10::intrusive_ptr<c10d::Backend>& inner);
  void configure(std::function<void(c10d::Backend&)> change) override;
  std::shared_ptr<Observer> observer_on(c10::Device device);
  // Null if the kernel cannot sum this tensor. It may block to set the kernel up.
  KernelCalls* kernel_for(const at::Tensor& tensor);
  // Returns what keeps the kernel from serving this group, or nothing.
  std::string set_up_kernel(c10::Device device);
  bool is_capturing(c10::Stream stream);
  void leave_watch();

  // forwarder_calls.cpp.
  Outgoing outgoing_barrier(const c10d::BarrierOptions& options, c10::Device device) const;
  Outgoing outgoing(const HookedCall& call, CallMode mode,
                    const c10d::ReduceOp* reduction = nullptr) const;

  // forwarder_launch.cpp.
  // Announces the call, runs `start`, which begins it and may return a Work, and wraps that Work.
  Handle launch(Outgoing& call, const std::function<Handle()>& start);
  // The same, for a call that goes to the inner backend.
  Handle forward(Outgoing& call, const std::function<Handle(c10d::Backend&)>& start);
  // Returns the inner backend. Before a first collective it blocks until all ranks have come.
  c10d::Backend& prepare_inner(const Outgoing& call);
  Handle call_inner(const std::function<Handle()>& start);
  Handle hand_out(const Handle& work, ForwardedCalls calls, bool unpacks_at_once);

  c10::intrusive_ptr<adapter::Backend> host_;
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<Options> options_;
  c10::Device device_;  // As in Request.
  std::shared_ptr<ForwardedGroup> group_;
  std::shared_ptr<DeviceWatch> watch_;
  std::atomic<bool> has_left_watch_ = false;
  std::atomic<bool> has_begun_a_collective_ = false;  // See prepare_inner.
  // It is set once the inner backend has carried a collective. Barriers then go there too.
  std::atomic<std::optional<c10::DeviceIndex>> device_of_inner_collectives_{std::nullopt};

  std::once_flag observer_made_;
  std::mutex changes_mutex_;
  std::vector<std::function<void(c10d::Backend&)>> pending_changes_;
  std::mutex kernel_mutex_;
  std::optional<std::string> obstacle_to_kernel_;  // It is set when the kernel has been set up.
  std::once_flag driver_opened_;
  std::shared_ptr<detail::cuda::Device> driver_;

  // As with NCCL's own backend, only one thread at a time may issue calls in such a block.
  std::optional<CoalescingBlock> block_;
  std::uint64_t blocks_ = 0;
};

}  // namespace stretto::adapter
