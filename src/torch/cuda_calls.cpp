#include "torch/cuda_calls.h"

#include <c10/core/DeviceGuard.h>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::adapter {

CudaCalls::CudaCalls(const detail::Communicator& group) {
  GroupOptions options = group.options();
  options.name += " (CUDA)";
  control_group_ = group.subgroup(detail::iota(group.size()), std::move(options));
}

std::shared_ptr<detail::cuda::DeviceGroup> CudaCalls::group_on(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  if (device_ && device != *device_)
    detail::reject("this rank's calls in this group are on ", *device_, ", but this one is on ",
                   device);
  if (!group_)
    group_ =
        detail::cuda::DeviceGroup::make(control_group_, detail::cuda::open_gpu(device.index()));
  device_ = device;
  return group_;
}

c10::intrusive_ptr<TaskWork> CudaCalls::run(const Plan& plan, c10d::OpType type,
                                            std::uint64_t sequence, bool async) {
  const c10::Device device = plan.device();
  const c10::DeviceGuard guard(device);
  const auto group = group_on(device);
  const std::vector<at::Tensor> results = plan.results();
  // NCCL would overwrite a residual that is also the output.
  const at::Tensor* given = plan.residual();
  const at::Tensor residual = given == nullptr                 ? at::Tensor()
                              : given->is_alias_of(results[0]) ? given->clone()
                                                               : *given;
  // An output's temporary is emptied on the current stream, so its call stays there. A transfer
  // would hold that stream up for its peer.
  std::vector<at::Tensor> held = plan.temporaries();
  const detail::Op op = plan.calls().front().signature.op;
  if (async && op == detail::Op::kRecv && !held.empty())
    detail::reject("recv: a tensor on a GPU must be contiguous");
  const bool aside = async && (held.empty() || op == detail::Op::kSend);
  for (const auto& tensors : {plan.tensors(Plan::Use::kRead), results})
    held.insert(held.end(), tensors.begin(), tensors.end());
  const auto owner = aside ? std::make_shared<std::vector<at::Tensor>>(std::move(held)) : nullptr;
  plan.pack();
  auto work = group->issue(plan.calls(), current_stream_on(device), aside, owner);
  plan.unpack();
  if (residual.defined() && !work->added_residual()) {
    const BareDispatch bare;
    results[0].add_(residual);
  }
  if (!async) return nullptr;
  return c10::make_intrusive<TaskWork>(control_group_->rank(), type, sequence, TaskWork::Tasks(),
                                       results, std::vector<OnDevice>{{std::move(work), device}});
}

void CudaCalls::close() {
  std::unique_lock lock(mutex_);
  auto group = std::move(group_);
  lock.unlock();
  if (group) group->flush();
  group = nullptr;
  control_group_->close(detail::kClosingGrace);
}

}  // namespace stretto::adapter
