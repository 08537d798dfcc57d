#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "cuda/all_reduce_kernel.h"

namespace stretto::adapter {

// An asynchronous launch of the kernel. It owns its tensors until it is waited for or has ended, so
// nothing needs recordStream: whatever reuses their memory after the wait is in order behind it.
class KernelWork final : public c10d::Work {
 public:
  // The launch is the last thing on `stream`.
  KernelWork(int rank, c10::Stream stream, std::vector<at::Tensor> outputs);

  bool wait(std::chrono::milliseconds timeout) override;
  void blockCurrentStream() override { wait(kNoTimeout); }
  bool isCompleted() override { return end_.query(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  friend class KernelCalls;

  // KernelCalls shares it, in case the program drops the work without a wait.
  struct Owner {
    std::mutex mutex;
    std::vector<c10::Storage> storages;
  };

  c10::Stream stream_;
  c10::Event end_;
  std::vector<at::Tensor> outputs_;
  std::shared_ptr<Owner> owner_ = std::make_shared<Owner>();
};

// Puts one group's launches of the all-reduce kernel on streams.
class KernelCalls {
 public:
  KernelCalls(std::shared_ptr<const detail::cuda::AllReduceKernel> kernel, int rank,
              c10::Device device);

  c10::Device device() const { return own_stream_.device(); }

  // out = the sum over ranks of `in`, plus `residual` if that is defined. The tensors are
  // contiguous. It runs on the current stream.
  void all_reduce(const at::Tensor& in, const at::Tensor& residual, const at::Tensor& out);
  // The same in place, on a stream of the group's own, after what is on the current one now.
  c10::intrusive_ptr<c10d::Work> start_all_reduce(const at::Tensor& tensor);
  // Blocks until all launches have ended. Peers need this rank's, so it must not exit before.
  void synchronize();
  // See AllReduceKernel. Any thread may call these two, and they never block.
  std::optional<Error> error() const { return kernel_->error(); }
  void abort() const { kernel_->abort(); }

 private:
  struct LastLaunch {
    c10::Stream stream;
    std::uint64_t capture;
    c10::Event end;
  };
  struct InFlight {
    c10::Event end;
    std::shared_ptr<KernelWork::Owner> owner;
  };

  c10::Stream current_stream_for(const at::Tensor& tensor) const;
  // Returns whether the launch has gone into a graph.
  bool launch(const at::Tensor& in, const at::Tensor& residual, const at::Tensor& out,
              c10::Stream stream);

  std::shared_ptr<const detail::cuda::AllReduceKernel> kernel_;
  int rank_;
  c10::Stream own_stream_;
  std::mutex mutex_;
  std::array<std::optional<LastLaunch>, 2> last_;  // By AllReduceKernel::Buffers.
  std::deque<InFlight> in_flight_;
};

}  // namespace stretto::adapter
