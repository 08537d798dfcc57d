#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "torch/plan.h"
#include "torch/releases.h"
#include "torch/work.h"

namespace stretto::adapter {

class Forwarder;

// A group's backend for tensors on the CPU.
//
// Where PyTorch has an old and a new name for a method, this class overrides the old one, which
// works in every release.
class Backend final : public BackendOfRelease {
 public:
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using Lists = std::vector<Tensors>;

  // What a group passes on to those that are split from it, or merged with it.
  struct Traits {
    std::string asked_as;  // "gloo" under STRETTO_REPLACE_GLOO.
    std::string bundled_ucx;
    bool takes_cuda = false;  // See GroupSpec::takes_cuda.
  };

  struct Request {
    c10::intrusive_ptr<c10d::Store> store;
    int rank = 0;
    int size = 0;
    std::string name;
    std::chrono::milliseconds timeout{};
    std::vector<int> global_ranks = {};  // Empty for a world.
    // The default group's backend, if the new group is a part of that.
    c10::intrusive_ptr<Backend> world = {};
    // Live groups, through which some ranks may have met already.
    std::vector<c10::intrusive_ptr<Backend>> others = {};
    Traits traits = {};
    bool awaits_reconfigure = false;  // It meets no other rank until its first `reconfigure`.
    // Where `stretto run --survive` writes the exit status of each rank that has ended, if
    // anywhere.
    std::string statuses_folder = {};
  };

  // Blocks until all ranks have met. The caller must not hold the GIL.
  explicit Backend(const Request& request);
  Backend(std::shared_ptr<detail::Communicator> communicator, Traits traits, bool has_global_ranks);

  // backend.cpp: the group.
  // NOLINTNEXTLINE(readability-const-return-type): PyTorch's signature.
  const std::string getBackendName() const override { return "stretto"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return sequence_.load(); }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override;
  void enableCollectivesTiming() override { is_timed_.store(true); }
  // NOLINTNEXTLINE: older releases have nothing to override.
  bool collectivesTimingEnabled() const { return is_timed_.load(); }
  void note_flight_recorder() { has_flight_recorder_.store(true); }
  void startCoalescing() override;
  Handle endCoalescing() override;
  // PyTorch asks a group's default backend for these, also about tensors on the device.
  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override;
  bool supportsTensorAlloc(c10::DeviceIndex index) override;
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;
  std::shared_ptr<c10::Allocator> getMemAllocator() override;

  // recovery.cpp: going on with other ranks.
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override;
  // stretto.shrink. The caller must not hold the GIL.
  c10::intrusive_ptr<Backend> shrink_to_survivors();
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return reconfiguration_.store != nullptr; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  // As with Gloo, no call may be issued while it runs.
  Handle reconfigure(const c10d::ReconfigureOptions& options) override;
#endif

  // calls.cpp: the calls.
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
  Handle barrier_on_host(const c10d::BarrierOptions& options);
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;

  std::shared_ptr<detail::Communicator> shared_communicator() {
    communicator();
    return current_communicator();
  }
  // It leaves the name as it is, so it may be called before PyTorch has named the group. It is also
  // safe during `reconfigure`.
  std::shared_ptr<detail::Communicator> current_communicator() const;

  // False for a world, also one that is made beside the default group.
  bool has_global_ranks() const { return has_global_ranks_; }

  // For the group's Forwarder, which owns this backend.
  void set_device_side(Forwarder* forwarder) { device_side_.store(forwarder); }

  // out = the sum over ranks of `input`, plus `residual` if there is one. It blocks.
  void fused_all_reduce(const at::Tensor& input, const at::Tensor* residual, const at::Tensor& out);

 private:
  // What a group that was made with enable_reconfigure needs.
  struct Reconfiguration {
    c10::intrusive_ptr<c10d::Store> store = {};
    std::uint64_t id = 0;  // It tells this backend's handle from the others.
    // A call that `reconfigure` has cancelled may still be on its way out of the old communicator.
    std::shared_ptr<detail::Communicator> previous = {};
  };

  // Has `build` fill in a plan, and launches it.
  template <class Build>
  Handle issue(detail::Op op, c10d::OpType type, CallMode mode, Build build);
  // An error's message ends with what `addition` makes of the group's failure.
  Handle run_barrier(const c10d::BarrierOptions& options,
                     const std::function<std::string(const detail::Failure&)>& addition);
  // launch.cpp.
  Handle launch(Plan& plan, c10d::OpType type, CallMode mode);
  Handle dispatch(Plan& plan, c10d::OpType type, CallMode mode);
  Handle submit(detail::TaskKind kind, std::unique_ptr<detail::CallSequence> call_sequence,
                Tensors results, c10d::OpType type, CallMode mode);
  // A blocking call usually returns no Work, which saves time. Some of PyTorch's tools need one.
  bool needs_work(CallMode mode) const;
  // Readies a new work for the program, and waits for it if its call is a blocking one.
  Handle hand_out(c10::intrusive_ptr<TaskWork> work, CallMode mode);
  // Shows the call that `start` makes to the profiler.
  Handle profiled(const Parameters& parameters, const std::function<Handle()>& start);
  void check_connected() const;
  detail::Communicator& communicator();
  c10::intrusive_ptr<Backend> make_once_for_cpu_and_device(
      const std::string& name, const std::function<c10::intrusive_ptr<Backend>()>& make);
  static std::shared_ptr<detail::Communicator> join(const Request& request);
  c10::intrusive_ptr<Backend> successor(std::shared_ptr<detail::Communicator> communicator,
                                        std::chrono::milliseconds timeout) const;

  std::shared_ptr<detail::Communicator> communicator_;
  std::vector<int> global_ranks_;
  Traits traits_;
  bool has_global_ranks_;  // It was given its ranks in the default group, so it is no world.
  c10::intrusive_ptr<Options> options_;
  std::atomic<bool> named_ = false;
  std::atomic<std::uint64_t> sequence_ = 0;
  std::atomic<std::uint64_t> transfers_ = 0;
  std::atomic<bool> is_timed_ = false;
  std::atomic<bool> has_flight_recorder_ = false;
  std::atomic<Forwarder*> device_side_ = nullptr;
  std::atomic<bool> has_ended_ = false;
  c10::intrusive_ptr<Backend> unclaimed_;  // See make_once_for_cpu_and_device.
  bool recorded_ = communicator_->recorded();
  Reconfiguration reconfiguration_;
  // Until the first `reconfigure`, the communicator has this rank alone, and takes no calls.
  std::atomic<bool> is_connected_ = true;
  mutable std::mutex mutex_;
  std::atomic<bool> coalescing_ = false;
  std::vector<c10::intrusive_ptr<TaskWork>> coalesced_;
};

}  // namespace stretto::adapter
