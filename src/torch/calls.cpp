// Each call of torch.distributed, as a Plan.
#include "base/errors.h"
#include "torch/backend.h"
#include "torch/errors.h"
#include "torch/forwarder.h"
#include "torch/gloo_phrases.h"
#include "torch/releases.h"
#include "torch/sparse.h"

namespace stretto::adapter {
namespace {

using c10d::OpType;
using detail::Op;
using enum Plan::Use;

template <class T>
T& only(Op op, std::vector<T>& items) {
  if (items.size() != 1) {
    detail::reject(name_of(op), ": takes one tensor or list for each rank, not ", items.size());
  }
  return items[0];
}

void check_pairs(Op op, std::size_t outputs, std::size_t inputs) {
  if (outputs != inputs) {
    detail::reject(name_of(op), ": has ", inputs, " inputs, but ", outputs, " outputs");
  }
}

Reduction reduction_of(const c10d::ReduceOp& op) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return {reduce_op_of(op)};
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (factor == nullptr) detail::reject("the reduction premul_sum needs a factor");
  return {ReduceOp::kPremulSum, factor->tensor_factor.defined()
                                    ? factor->tensor_factor.item<double>()
                                    : factor->double_factor};
}

detail::Call& add_reducing(Plan& plan, const at::Tensor& like, const c10d::ReduceOp& op) {
  const Reduction reduction = reduction_of(op);
  detail::Call& call = plan.add(like);
  call.signature.reduction = reduction.op;
  call.factor = reduction.factor;
  return call;
}

int32_t checked_root(Op op, int64_t root, int size) {
  if (root < 0 || root >= size) detail::reject_rank(op, root, size);
  return static_cast<int32_t>(root);
}

void add_all_reduce(Plan& plan, const at::Tensor& tensor, const c10d::ReduceOp& op) {
  detail::Call& call = add_reducing(plan, tensor, op);
  call.in = call.out = plan.single(tensor, kBoth);
}

void add_all_gather(Plan& plan, const at::Tensor& output, const at::Tensor& input, int size) {
  detail::Call& call = plan.add(input);
  call.in = plan.single(input, kRead);
  call.out = plan.parts(output, kWrite, call.in.count, size);
}

void add_reduce_scatter(Plan& plan, const at::Tensor& output, const at::Tensor& input,
                        const c10d::ReduceOp& op, int size) {
  detail::Call& call = add_reducing(plan, input, op);
  call.out = plan.single(output, kWrite);
  call.in = plan.parts(input, kRead, call.out.count, size);
}

void add_transfer(Plan& plan, std::vector<at::Tensor>& tensors, int peer, int tag) {
  const at::Tensor& tensor = only(plan.op(), tensors);
  detail::Call& call = plan.add(tensor);
  call.signature.root = peer;
  call.tag = tag;
  if (plan.op() == Op::kSend) {
    call.in = plan.single(tensor, kRead);
  } else {
    call.out = plan.single(tensor, kWrite);
  }
}

void check_like_x(const at::Tensor& x, const char* name, const at::Tensor& tensor) {
  if (tensor.scalar_type() != x.scalar_type() || tensor.sizes() != x.sizes()) {
    detail::reject("all_reduce: ", name, " is ", detail::name_of(dtype_of(tensor)), tensor.sizes(),
                   ", but x is ", detail::name_of(dtype_of(x)), x.sizes());
  }
  if (tensor.device() != x.device())
    detail::reject("all_reduce: ", name, " is on ", tensor.device(), ", but x is on ", x.device());
}

}  // namespace

template <class Build>
Backend::Handle Backend::issue(Op op, OpType type, CallMode mode, Build build) {
  try {
    Plan plan(op);
    build(plan);
    return launch(plan, type, mode);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInvalidArgument) communicator_->note_refusal(error.what());
    throw_to_torch(error);
  }
}

Backend::Handle Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return issue(Op::kBroadcast, OpType::BROADCAST, options, [&](Plan& plan) {
    const at::Tensor& tensor = only(plan.op(), tensors);
    detail::Call& call = plan.add(tensor);
    call.signature.root = checked_root(plan.op(), options.rootRank, size_);
    const bool is_root = call.signature.root == rank_;
    call.in = call.out = plan.single(tensor, is_root ? kRead : kWrite);
    if (is_root) plan.report(tensor);
  });
}

Backend::Handle Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (tensors.size() == 1 && tensors[0].is_sparse()) {
    return guarded([&] {
      const auto timeout =
          options.timeout.count() > 0 ? detail::limit_from(options.timeout) : detail::Duration();
      auto call_sequence =
          sparse_all_reduce(tensors[0], reduction_of(options.reduceOp).op, global_ranks_, timeout);
      constexpr OpType kType = OpType::_ALLREDUCE_SPARSE;
      const auto start = [&] {
        return submit(detail::TaskKind::kCollective, std::move(call_sequence), tensors, kType,
                      options);
      };
      if (!at::hasCallbacks()) return start();
      const detail::Call shown({Op::kAllReduce});
      return profiled({kType, options.asyncOp, {&shown, 1}, tensors, tensors}, start);
    });
  }
  return issue(Op::kAllReduce, OpType::ALLREDUCE, options, [&](Plan& plan) {
    add_all_reduce(plan, only(plan.op(), tensors), options.reduceOp);
  });
}

Backend::Handle Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

Backend::Handle Backend::allreduce_coalesced(Tensors& tensors,
                                             const c10d::AllreduceCoalescedOptions& options) {
  return issue(Op::kAllReduce, OpType::ALLREDUCE_COALESCED, options, [&](Plan& plan) {
    for (const at::Tensor& tensor : tensors) add_all_reduce(plan, tensor, options.reduceOp);
  });
}

Backend::Handle Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return issue(Op::kReduce, OpType::REDUCE, options, [&](Plan& plan) {
    const at::Tensor& tensor = only(plan.op(), tensors);
    detail::Call& call = add_reducing(plan, tensor, options.reduceOp);
    call.signature.root = checked_root(plan.op(), options.rootRank, size_);
    if (call.signature.root == rank_) {
      call.in = call.out = plan.single(tensor, kBoth);
    } else {
      call.in = plan.single(tensor, kRead);
      plan.report(tensor);
    }
  });
}

Backend::Handle Backend::allgather(Lists& outputs, Tensors& inputs,
                                   const c10d::AllgatherOptions& options) {
  return issue(Op::kAllGather, OpType::ALLGATHER, options, [&](Plan& plan) {
    detail::Call& call = plan.add(only(plan.op(), inputs));
    call.in = plan.single(inputs[0], kRead);
    call.out = plan.list(only(plan.op(), outputs), kWrite, size_);
  });
}

Backend::Handle Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                         const c10d::AllgatherOptions& options) {
  return issue(Op::kAllGather, OpType::_ALLGATHER_BASE, options,
               [&](Plan& plan) { add_all_gather(plan, output, input, size_); });
}

// The outputs are by rank, and then by input.
Backend::Handle Backend::allgather_coalesced(Lists& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& options) {
  Lists by_input(inputs.size());
  return issue(Op::kAllGather, OpType::ALLGATHER_COALESCED, options, [&](Plan& plan) {
    for (const Tensors& of_rank : outputs) {
      check_pairs(plan.op(), of_rank.size(), inputs.size());
      for (std::size_t i = 0; i < inputs.size(); ++i) by_input[i].push_back(of_rank[i]);
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      detail::Call& call = plan.add(inputs[i]);
      call.in = plan.single(inputs[i], kRead);
      call.out = plan.list(by_input[i], kWrite, size_);
    }
  });
}

Backend::Handle Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                         const c10d::AllgatherOptions& options) {
  return issue(Op::kAllGather, coalesced_all_gather_type(), options, [&](Plan& plan) {
    check_pairs(plan.op(), outputs.size(), inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i)
      add_all_gather(plan, outputs[i], inputs[i], size_);
  });
}

Backend::Handle Backend::gather(Lists& outputs, Tensors& inputs,
                                const c10d::GatherOptions& options) {
  return issue(Op::kGather, OpType::GATHER, options, [&](Plan& plan) {
    detail::Call& call = plan.add(only(plan.op(), inputs));
    call.signature.root = checked_root(plan.op(), options.rootRank, size_);
    call.in = plan.single(inputs[0], kRead);
    if (call.signature.root == rank_) call.out = plan.list(only(plan.op(), outputs), kWrite, size_);
  });
}

Backend::Handle Backend::gather_single(at::Tensor& output, at::Tensor& input,
                                       const c10d::GatherOptions& options) {
  return issue(Op::kGather, OpType::GATHER, options, [&](Plan& plan) {
    detail::Call& call = plan.add(input);
    call.signature.root = checked_root(plan.op(), options.rootRank, size_);
    call.in = plan.single(input, kRead);
    if (call.signature.root == rank_) call.out = plan.parts(output, kWrite, call.in.count, size_);
  });
}

Backend::Handle Backend::scatter(Tensors& outputs, Lists& inputs,
                                 const c10d::ScatterOptions& options) {
  return issue(Op::kScatter, OpType::SCATTER, options, [&](Plan& plan) {
    detail::Call& call = plan.add(only(plan.op(), outputs));
    call.signature.root = checked_root(plan.op(), options.rootRank, size_);
    call.out = plan.single(outputs[0], kWrite);
    if (call.signature.root == rank_) call.in = plan.list(only(plan.op(), inputs), kRead, size_);
  });
}

Backend::Handle Backend::reduce_scatter(Tensors& outputs, Lists& inputs,
                                        const c10d::ReduceScatterOptions& options) {
  return issue(Op::kReduceScatter, OpType::REDUCE_SCATTER, options, [&](Plan& plan) {
    detail::Call& call = add_reducing(plan, only(plan.op(), outputs), options.reduceOp);
    call.in = plan.list(only(plan.op(), inputs), kRead, size_);
    call.out = plan.single(outputs[0], kWrite);
  });
}

Backend::Handle Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                              const c10d::ReduceScatterOptions& options) {
  return issue(Op::kReduceScatter, OpType::_REDUCE_SCATTER_BASE, options, [&](Plan& plan) {
    add_reduce_scatter(plan, output, input, options.reduceOp, size_);
  });
}

Backend::Handle Backend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  return issue(Op::kReduceScatter, coalesced_reduce_scatter_type(), options, [&](Plan& plan) {
    check_pairs(plan.op(), outputs.size(), inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      add_reduce_scatter(plan, outputs[i], inputs[i], options.reduceOp, size_);
    }
  });
}

Backend::Handle Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                       std::vector<int64_t>& output_splits,
                                       std::vector<int64_t>& input_splits,
                                       const c10d::AllToAllOptions& options) {
  return issue(Op::kAllToAll, OpType::ALLTOALL_BASE, options, [&](Plan& plan) {
    detail::Call& call = plan.add(input);
    call.in = plan.rows(input, kRead, input_splits, size_);
    call.out = plan.rows(output, kWrite, output_splits, size_);
  });
}

Backend::Handle Backend::alltoall(Tensors& outputs, Tensors& inputs,
                                  const c10d::AllToAllOptions& options) {
  return issue(Op::kAllToAll, OpType::ALLTOALL, options, [&](Plan& plan) {
    if (inputs.empty()) detail::reject("all_to_all: the input list is empty");
    detail::Call& call = plan.add(inputs[0]);
    call.in = plan.list(inputs, kRead, size_);
    call.out = plan.list(outputs, kWrite, size_);
  });
}

Backend::Handle Backend::send(Tensors& tensors, int peer, int tag) {
  return issue(Op::kSend, OpType::SEND, true,
               [&](Plan& plan) { add_transfer(plan, tensors, peer, tag); });
}

Backend::Handle Backend::recv(Tensors& tensors, int peer, int tag) {
  return issue(Op::kRecv, OpType::RECV, true, [&](Plan& plan) {
    add_transfer(plan, tensors, checked_root(plan.op(), peer, size_), tag);
  });
}

Backend::Handle Backend::recvAnysource(Tensors& tensors, int tag) {
  return issue(Op::kRecv, OpType::RECVANYSOURCE, true,
               [&](Plan& plan) { add_transfer(plan, tensors, kAnySource, tag); });
}

Backend::Handle Backend::barrier(const c10d::BarrierOptions& options) {
  Forwarder* const device_side = device_side_.load();
  return device_side != nullptr ? device_side->barrier_of_group(options) : barrier_on_host(options);
}

Backend::Handle Backend::barrier_on_host(const c10d::BarrierOptions& options) {
  return run_barrier(options, gloo_on_barrier);
}

// Every timeout of Stretto's names all missing ranks, on every rank that is there. So
// `wait_all_ranks` changes only the line in Gloo's words.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  if (options.timeout.count() == 0) blocking.timeout = std::chrono::milliseconds(1);
  const auto limit = options.timeout.count() < 0 ? options_->timeout : options.timeout;
  run_barrier(blocking, [&](const detail::Failure& failure) {
    return gloo_on_monitored_barrier(failure, rank_, wait_all_ranks, limit);
  });
}

Backend::Handle Backend::run_barrier(
    const c10d::BarrierOptions& options,
    const std::function<std::string(const detail::Failure&)>& addition) {
  try {
    Plan plan(Op::kBarrier);
    plan.add_barrier();
    return launch(plan, OpType::BARRIER, options);
  } catch (const Error& error) {
    const std::optional<detail::Failure> failure = communicator_->failure();
    throw_to_torch({error.kind(), error.what() + (failure ? addition(*failure) : "")});
  }
}

void Backend::fused_all_reduce(const at::Tensor& input, const at::Tensor* residual,
                               const at::Tensor& out) {
  const auto check_arguments = [&] {
    check_like_x(input, "out", out);
    if (residual != nullptr) check_like_x(input, "residual", *residual);
  };
  if (Forwarder* const device_side = input.is_cpu() ? nullptr : device_side_.load()) {
    guarded(check_arguments);
    return device_side->fused_all_reduce(input, residual, out);
  }
  issue(Op::kAllReduce, OpType::ALLREDUCE, false, [&](Plan& plan) {
    check_arguments();
    detail::Call& call = plan.add(input);
    call.in = plan.single(input, kRead);
    call.out = plan.single(out, kWrite);
    if (residual != nullptr) call.residual = plan.single(*residual, kRead).data;
    // dist.all_reduce sees complex numbers as pairs, and a rank may call either.
    if (input.is_complex()) {
      call.signature.dtype = dtype_of(c10::toRealValueType(input.scalar_type()));
      call.in.count = call.out.count = 2 * call.in.count;
    }
  });
}

}  // namespace stretto::adapter
