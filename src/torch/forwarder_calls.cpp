// Each call of torch.distributed, as the watcher sees it and as the inner backend gets it.
#include <ATen/ops/view_as_real.h>

#include <utility>

#include "base/errors.h"
#include "torch/errors.h"
#include "torch/forwarder.h"
#include "torch/python_devices.h"

namespace stretto::adapter {
namespace {

using detail::Op;
using enum Plan::Use;

Forwarder::Tensors flattened(const Forwarder::Lists& lists) {
  Forwarder::Tensors tensors;
  for (const auto& list : lists) tensors.insert(tensors.end(), list.begin(), list.end());
  return tensors;
}

// The elements for each rank. Splits that the backend will refuse give none.
std::vector<std::uint64_t> counts_in_rows(const at::Tensor& tensor,
                                          const std::vector<int64_t>& splits, int size) {
  if (splits.empty()) return std::vector<std::uint64_t>(size, tensor.numel() / size);
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  std::vector<std::uint64_t> counts;
  counts.reserve(splits.size());
  for (const int64_t split : splits) counts.push_back(rows > 0 ? tensor.numel() / rows * split : 0);
  return counts;
}

std::vector<std::uint64_t> counts_in_list(const Forwarder::Tensors& tensors) {
  std::vector<std::uint64_t> counts;
  counts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) counts.push_back(tensor.numel());
  return counts;
}

}  // namespace

Forwarder::Outgoing Forwarder::outgoing(const HookedCall& call, CallMode mode,
                                        const c10d::ReduceOp* reduction) const {
  return guarded([&] {
    const Tensors& tensors = call.inputs.empty() ? call.outputs : call.inputs;
    if (tensors.empty()) detail::reject(name_of(call.op), ": there are no tensors");
    Outgoing made = {announcement_of(call, rank_, size_), tensors[0].device(), mode};
    made.announcement.signature.flags |= detail::Signature::kForwarded;
    if (reduction != nullptr) made.announcement.signature.reduction = reduce_op_of(*reduction);
    // The ranks of a sparse sum have the same shape, so it would look like a dense one.
    if (tensors[0].is_sparse()) made.announcement.signature.flags |= detail::Signature::kSparse;
    return made;
  });
}

Forwarder::Outgoing Forwarder::outgoing_barrier(const c10d::BarrierOptions& options,
                                                c10::Device device) const {
  Outgoing made = {announcement_of({Op::kBarrier, {}, {}}, rank_, size_), device, options};
  made.announcement.signature.flags |= detail::Signature::kForwarded;
  return made;
}

Forwarder::Handle Forwarder::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  Outgoing call =
      outgoing({Op::kBroadcast, tensors, {}, static_cast<int>(options.rootRank)}, options);
  Tensors in_out = call.packed.pack(tensors, options.rootRank == rank_ ? kRead : kWrite);
  return forward(call, [&](auto& inner) { return inner.broadcast(in_out, options); });
}

Forwarder::Handle Forwarder::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  Outgoing call = outgoing({Op::kAllReduce, tensors, {}}, options, &options.reduceOp);
  Tensors in_out = call.packed.pack(tensors, kBoth);
  return launch(call, [&]() -> Handle {
    const bool is_plain_sum = in_out.size() == 1 && options.reduceOp.op_ == c10d::ReduceOp::SUM;
    KernelCalls* const kernel = is_plain_sum ? kernel_for(in_out[0]) : nullptr;
    if (kernel == nullptr) return prepare_inner(call).allreduce(in_out, options);
    call.bypasses_inner = true;
    if (options.asyncOp) return kernel->start_all_reduce(in_out[0]);
    kernel->all_reduce(in_out[0], {}, in_out[0]);
    return nullptr;
  });
}

Forwarder::Handle Forwarder::allreduce_sparse(Tensors& tensors,
                                              const c10d::AllreduceOptions& options) {
  Outgoing call = outgoing({Op::kAllReduce, tensors, {}}, options, &options.reduceOp);
  return forward(call, [&](auto& inner) { return inner.allreduce_sparse(tensors, options); });
}

Forwarder::Handle Forwarder::allreduce_coalesced(Tensors& tensors,
                                                 const c10d::AllreduceCoalescedOptions& options) {
  Outgoing call = outgoing({Op::kAllReduce, tensors, {}}, options, &options.reduceOp);
  Tensors in_out = call.packed.pack(tensors, kBoth);
  return forward(call, [&](auto& inner) { return inner.allreduce_coalesced(in_out, options); });
}

Forwarder::Handle Forwarder::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  Outgoing call = outgoing({Op::kReduce, tensors, {}, static_cast<int>(options.rootRank)}, options,
                           &options.reduceOp);
  Tensors in_out = call.packed.pack(tensors, options.rootRank == rank_ ? kBoth : kRead);
  return forward(call, [&](auto& inner) { return inner.reduce(in_out, options); });
}

Forwarder::Handle Forwarder::allgather(Lists& outputs, Tensors& inputs,
                                       const c10d::AllgatherOptions& options) {
  Outgoing call = outgoing({Op::kAllGather, inputs, flattened(outputs)}, options);
  Tensors in = call.packed.pack(inputs, kRead);
  Lists out = call.packed.pack(outputs, kWrite);
  return forward(call, [&](auto& inner) { return inner.allgather(out, in, options); });
}

Forwarder::Handle Forwarder::_allgather_base(at::Tensor& output, at::Tensor& input,
                                             const c10d::AllgatherOptions& options) {
  Outgoing call = outgoing({Op::kAllGather, {input}, {output}}, options);
  at::Tensor in = call.packed.pack(input, kRead);
  at::Tensor out = call.packed.pack(output, kWrite);
  return forward(call, [&](auto& inner) { return inner._allgather_base(out, in, options); });
}

Forwarder::Handle Forwarder::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  Outgoing call = outgoing({Op::kAllGather, inputs, flattened(outputs)}, options);
  Tensors in = call.packed.pack(inputs, kRead);
  Lists out = call.packed.pack(outputs, kWrite);
  return forward(call, [&](auto& inner) { return inner.allgather_coalesced(out, in, options); });
}

Forwarder::Handle Forwarder::allgather_into_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  Outgoing call = outgoing({Op::kAllGather, inputs, outputs}, options);
  Tensors in = call.packed.pack(inputs, kRead);
  Tensors out = call.packed.pack(outputs, kWrite);
  return forward(
      call, [&](auto& inner) { return inner.allgather_into_tensor_coalesced(out, in, options); });
}

Forwarder::Handle Forwarder::gather(Lists& outputs, Tensors& inputs,
                                    const c10d::GatherOptions& options) {
  Outgoing call = outgoing(
      {Op::kGather, inputs, flattened(outputs), static_cast<int>(options.rootRank)}, options);
  Tensors in = call.packed.pack(inputs, kRead);
  Lists out = call.packed.pack(outputs, kWrite);
  return forward(call, [&](auto& inner) { return inner.gather(out, in, options); });
}

Forwarder::Handle Forwarder::gather_single(at::Tensor& output, at::Tensor& input,
                                           const c10d::GatherOptions& options) {
  Outgoing call =
      outgoing({Op::kGather, {input}, {output}, static_cast<int>(options.rootRank)}, options);
  at::Tensor in = call.packed.pack(input, kRead);
  at::Tensor out = call.packed.pack(output, kWrite);
  return forward(call, [&](auto& inner) { return gather_single_on(inner, out, in, options); });
}

Forwarder::Handle Forwarder::scatter(Tensors& outputs, Lists& inputs,
                                     const c10d::ScatterOptions& options) {
  Outgoing call = outgoing(
      {Op::kScatter, flattened(inputs), outputs, static_cast<int>(options.rootRank)}, options);
  Lists in = call.packed.pack(inputs, kRead);
  Tensors out = call.packed.pack(outputs, kWrite);
  return forward(call, [&](auto& inner) { return inner.scatter(out, in, options); });
}

Forwarder::Handle Forwarder::reduce_scatter(Tensors& outputs, Lists& inputs,
                                            const c10d::ReduceScatterOptions& options) {
  Outgoing call =
      outgoing({Op::kReduceScatter, flattened(inputs), outputs}, options, &options.reduceOp);
  Lists in = call.packed.pack(inputs, kRead);
  Tensors out = call.packed.pack(outputs, kWrite);
  return forward(call, [&](auto& inner) { return inner.reduce_scatter(out, in, options); });
}

Forwarder::Handle Forwarder::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                                  const c10d::ReduceScatterOptions& options) {
  Outgoing call = outgoing({Op::kReduceScatter, {input}, {output}}, options, &options.reduceOp);
  at::Tensor in = call.packed.pack(input, kRead);
  at::Tensor out = call.packed.pack(output, kWrite);
  return forward(call, [&](auto& inner) { return inner._reduce_scatter_base(out, in, options); });
}

Forwarder::Handle Forwarder::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  Outgoing call = outgoing({Op::kReduceScatter, inputs, outputs}, options, &options.reduceOp);
  Tensors in = call.packed.pack(inputs, kRead);
  Tensors out = call.packed.pack(outputs, kWrite);
  return forward(
      call, [&](auto& inner) { return inner.reduce_scatter_tensor_coalesced(out, in, options); });
}

Forwarder::Handle Forwarder::alltoall_base(at::Tensor& output, at::Tensor& input,
                                           std::vector<int64_t>& output_splits,
                                           std::vector<int64_t>& input_splits,
                                           const c10d::AllToAllOptions& options) {
  Outgoing call = outgoing({Op::kAllToAll, {input}, {output}}, options);
  add_splits(call.announcement, counts_in_rows(input, input_splits, size_),
             counts_in_rows(output, output_splits, size_), size_);
  at::Tensor in = call.packed.pack(input, kRead);
  at::Tensor out = call.packed.pack(output, kWrite);
  return forward(call, [&](auto& inner) {
    return inner.alltoall_base(out, in, output_splits, input_splits, options);
  });
}

Forwarder::Handle Forwarder::alltoall(Tensors& outputs, Tensors& inputs,
                                      const c10d::AllToAllOptions& options) {
  Outgoing call = outgoing({Op::kAllToAll, inputs, outputs}, options);
  add_splits(call.announcement, counts_in_list(inputs), counts_in_list(outputs), size_);
  Tensors in = call.packed.pack(inputs, kRead);
  Tensors out = call.packed.pack(outputs, kWrite);
  return forward(call, [&](auto& inner) { return inner.alltoall(out, in, options); });
}

Forwarder::Handle Forwarder::send(Tensors& tensors, int peer, int tag) {
  Outgoing call = outgoing({Op::kSend, tensors, {}, peer}, CallMode(/*async=*/true));
  Tensors in = call.packed.pack(tensors, kRead);
  return forward(call, [&](auto& inner) { return inner.send(in, peer, tag); });
}

Forwarder::Handle Forwarder::recv(Tensors& tensors, int peer, int tag) {
  Outgoing call = outgoing({Op::kRecv, {}, tensors, peer}, CallMode(/*async=*/true));
  Tensors out = call.packed.pack(tensors, kWrite);
  return forward(call, [&](auto& inner) { return inner.recv(out, peer, tag); });
}

Forwarder::Handle Forwarder::recvAnysource(Tensors& tensors, int tag) {
  Outgoing call = outgoing({Op::kRecv, {}, tensors, kAnySource}, CallMode(/*async=*/true));
  Tensors out = call.packed.pack(tensors, kWrite);
  return forward(call, [&](auto& inner) { return inner.recvAnysource(out, tag); });
}

Forwarder::Handle Forwarder::barrier(const c10d::BarrierOptions& options) {
  c10::Device device = options.device.value_or(device_);
  if (!options.device_ids.empty())
    device = {device_.type(), static_cast<c10::DeviceIndex>(options.device_ids[0])};
  if (!device.is_cpu() && !device.has_index()) device = current_device(device.type());
  Outgoing call = outgoing_barrier(options, device);
  return forward(call, [&](auto& inner) {
    Handle work = inner.barrier(options);
    call.after_wait = watch_->compare_calls(group_);
    return work;
  });
}

// NCCL's barrier also waits for the device. A group that has had no collective there does without
// a communicator of NCCL's: each rank waits for its own device, and then they meet on the host.
Forwarder::Handle Forwarder::barrier_of_group(const c10d::BarrierOptions& options) {
  if (const auto index = device_of_inner_collectives_.load()) {
    c10d::BarrierOptions on_device = options;
    on_device.device = c10::Device(device_.type(), *index);
    return barrier(on_device);
  }
  const ForwardedGroup::Parts parts = group_->parts();
  // The barrier is announced, so that the watcher sees a mismatch if another rank has launched the
  // kernel instead.
  if (parts.kernel) {
    Outgoing call = outgoing_barrier(options, parts.kernel->device());
    call.bypasses_inner = true;
    launch(call, [] { return nullptr; });
  }
  if (!options.asyncOp && has_started_device()) {
    current_stream_on(current_device(device_.type())).synchronize();
    if (parts.kernel) parts.kernel->synchronize();
  }
  Handle work = host_->barrier_on_host(options);
  guarded([&] {
    const auto wait_for_comparison = watch_->compare_calls(group_);
    if (!options.asyncOp) wait_for_comparison();
  });
  return work;
}

void Forwarder::fused_all_reduce(const at::Tensor& input, const at::Tensor* residual,
                                 const at::Tensor& out) {
  const BareDispatch bare;
  PackedTensors packed;
  // dist.all_reduce sees complex numbers as pairs, and a rank may call either.
  const auto prepare = [&](const at::Tensor& tensor, Plan::Use use) {
    const at::Tensor plain = packed.pack(tensor, use);
    return plain.is_complex() ? at::view_as_real(plain) : plain;
  };
  const at::Tensor result = prepare(out, kWrite);
  at::Tensor in = prepare(input, kRead);
  if (in.is_alias_of(result) && in.const_data_ptr() != result.const_data_ptr()) in = in.clone();
  at::Tensor addend = residual != nullptr ? prepare(*residual, kRead) : at::Tensor();
  if (addend.defined() && addend.is_alias_of(result)) addend = addend.clone();

  c10d::AllreduceOptions options;
  options.asyncOp = false;
  Tensors in_out = {result};
  Outgoing call = outgoing({Op::kAllReduce, in_out, {}}, options, &options.reduceOp);
  const Handle work = launch(call, [&]() -> Handle {
    if (KernelCalls* const kernel = kernel_for(in)) {
      call.bypasses_inner = true;
      kernel->all_reduce(in, addend, result);
      return nullptr;
    }
    if (in.const_data_ptr() != result.const_data_ptr()) result.copy_(in);
    return prepare_inner(call).allreduce(in_out, options);
  });
  if (work) work->wait();
  if (addend.defined() && !call.bypasses_inner) result.add_(addend);
  packed.unpack();
}

}  // namespace stretto::adapter
