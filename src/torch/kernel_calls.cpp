#include "torch/kernel_calls.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <thread>
#include <utility>

#include "base/errors.h"
#include "torch/device_streams.h"
#include "torch/plan.h"

namespace stretto::adapter {
namespace {

using Buffers = detail::cuda::AllReduceKernel::Buffers;

}  // namespace

KernelWork::KernelWork(int rank, c10::Stream stream, std::vector<at::Tensor> outputs)
    : Work(rank, c10d::OpType::ALLREDUCE),
      stream_(stream),
      end_(event_after(stream)),
      outputs_(std::move(outputs)) {
  for (const at::Tensor& output : outputs_) owner_->storages.push_back(output.storage());
}

// As under NCCL, a wait with a limit blocks the host.
bool KernelWork::wait(std::chrono::milliseconds timeout) {
  const auto deadline = detail::Clock::now() + timeout;
  while (timeout != kNoTimeout && !end_.query()) {
    TORCH_CHECK(detail::Clock::now() < deadline, "all_reduce has not ended after ", timeout.count(),
                " ms");
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  end_.block(current_stream_on(stream_.device()));
  std::vector<c10::Storage> storages;  // They are dropped after the lock is gone.
  const std::scoped_lock lock(owner_->mutex);
  storages.swap(owner_->storages);
  return true;
}

// The future records its own event on the kernel's stream, so no other stream is made to wait.
c10::intrusive_ptr<c10::ivalue::Future> KernelWork::getFuture() {
  return future_after(stream_, outputs_);
}

// The group's stream has high priority, so that it is none of those that programs take from
// PyTorch's pool of normal priority.
KernelCalls::KernelCalls(std::shared_ptr<const detail::cuda::AllReduceKernel> kernel, int rank,
                         c10::Device device)
    : kernel_(std::move(kernel)),
      rank_(rank),
      own_stream_(c10::impl::VirtualGuardImpl(device.type())
                      .getStreamFromGlobalPool(device, /*isHighPriority=*/true)) {}

c10::Stream KernelCalls::current_stream_for(const at::Tensor& tensor) const {
  if (tensor.device() != own_stream_.device()) {
    detail::reject("all_reduce: this rank runs the group's kernel on ", own_stream_.device(),
                   ", but the tensor is on ", tensor.device());
  }
  return current_stream_on(tensor.device());
}

void KernelCalls::all_reduce(const at::Tensor& in, const at::Tensor& residual,
                             const at::Tensor& out) {
  const c10::Stream current = current_stream_for(in);
  const std::scoped_lock lock(mutex_);
  launch(in, residual, out, current);
}

c10::intrusive_ptr<c10d::Work> KernelCalls::start_all_reduce(const at::Tensor& tensor) {
  event_after(current_stream_for(tensor)).block(own_stream_);
  const std::scoped_lock lock(mutex_);
  const bool is_captured = launch(tensor, {}, tensor, own_stream_);
  auto work = c10::make_intrusive<KernelWork>(rank_, own_stream_, std::vector{tensor});
  // A capture cannot end before the wait, and its events cannot be queried.
  if (!is_captured) in_flight_.push_back({event_after(own_stream_), work->owner_});
  return work;
}

bool KernelCalls::launch(const at::Tensor& in, const at::Tensor& residual, const at::Tensor& out,
                         c10::Stream stream) {
  const std::uint64_t capture = kernel_->device().capture_of(stream.native_handle());
  while (capture == 0 && !in_flight_.empty() && in_flight_.front().end.query())
    in_flight_.pop_front();
  const Buffers buffers = capture != 0 ? Buffers::kGraphs : Buffers::kEager;
  // An event cannot pass from one capture to another.
  std::optional<LastLaunch>& last = last_[static_cast<std::size_t>(buffers)];
  if (last && last->stream != stream && last->capture == capture) last->end.block(stream);

  const auto count = static_cast<std::size_t>(in.numel());
  detail::Call call({detail::Op::kAllReduce, dtype_of(in)},
                    detail::BufferList::single(in.const_data_ptr(), count),
                    detail::BufferList::single(out.mutable_data_ptr(), count));
  if (residual.defined()) call.residual = static_cast<const std::byte*>(residual.const_data_ptr());
  kernel_->launch(call, buffers, stream.native_handle());

  if (!last) last.emplace(LastLaunch{stream, capture, c10::Event(stream.device_type())});
  last->stream = stream;
  last->capture = capture;
  last->end.record(stream);
  return capture != 0;
}

// Nothing tells on which streams graphs have been replayed, so after a capture this waits for the
// whole device.
void KernelCalls::synchronize() {
  const std::scoped_lock lock(mutex_);
  const auto& [eager, captured] = last_;
  if (eager) eager->end.synchronize();
  if (captured) {
    c10::impl::VirtualGuardImpl(own_stream_.device_type())
        .synchronizeDevice(own_stream_.device_index());
  }
  in_flight_.clear();
}

}  // namespace stretto::adapter
