#include "torch/profile.h"

#include <ATen/ThreadLocalState.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "torch/releases.h"

namespace stretto::adapter {
namespace {

// The names are those of PyTorch's NCCL backend, which tools for traces know.
std::string collective_name(const Parameters& parameters) {
  using enum c10d::OpType;
  const detail::Call& call = parameters.calls[0];
  const detail::Op op = call.signature.op;
  if (op == detail::Op::kAllGather && parameters.type == coalesced_all_gather_type()) {
    return "allgather_into_tensor_coalesced";
  }
  if (op == detail::Op::kReduceScatter && parameters.type == coalesced_reduce_scatter_type()) {
    return "reduce_scatter_tensor_coalesced";
  }
  // clang-format off
  switch (parameters.type) {
    case ALLREDUCE: case _ALLREDUCE_SPARSE: return "allreduce";
    case ALLREDUCE_COALESCED: return "allreduce_coalesced";
    case _ALLGATHER_BASE: return "_allgather_base";
    case _REDUCE_SCATTER_BASE: return "_reduce_scatter_base";
    case ALLTOALL_BASE: return call.in.segments || call.out.segments ? "all_to_allv" : "all_to_all";
    default: return std::string(name_of(op));
  }
  // clang-format on
}

// The elements for each rank. The list is empty for a buffer without a list of segments.
std::vector<int64_t> splits_of(const detail::BufferList& side, std::size_t size) {
  std::vector<int64_t> splits(side.segments != nullptr ? size : 0);
  for (std::size_t rank = 0; rank < splits.size(); ++rank) {
    splits[rank] = static_cast<int64_t>(side.segments[rank].count);
  }
  return splits;
}

int64_t elements_in(const std::vector<at::Tensor>& tensors) {
  return std::transform_reduce(tensors.begin(), tensors.end(), int64_t{0}, std::plus(),
                               [](const at::Tensor& tensor) { return tensor.numel(); });
}

// The distance between the ranks. As in the NCCL backend, it is -1 if they are not evenly spaced.
int stride_of(const std::vector<int>& ranks) {
  const int stride = ranks.size() > 1 ? ranks[1] - ranks[0] : 0;
  const auto differs = [&](int a, int b) { return b - a != stride; };
  return stride >= 0 && std::ranges::adjacent_find(ranks, differs) == ranks.end() ? stride : -1;
}

}  // namespace

// The profiler pastes names into its JSON as they are.
Profile::Profile(ProfiledGroup group, std::int64_t sequence, bool is_transfer)
    : group_(std::move(group)), sequence_(sequence, is_transfer) {
  const auto breaks_json = [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; };
  for (std::string* text : {&group_.name, &group_.description})
    std::ranges::replace_if(*text, breaks_json, '\'');
}

void Profile::around_issue(const Parameters& parameters, const std::function<void()>& issue) {
  const auto& [type, async, calls, inputs, outputs] = parameters;
  const detail::Op op = calls[0].signature.op;
  const int size = static_cast<int>(group_.global_ranks.size());
  const int rank = has_root(op) || is_transfer(op) ? calls[0].signature.root : group_.rank;
  const auto& any = inputs.empty() ? outputs : inputs;
  const at::ScalarType dtype = any.empty() ? at::kByte : any[0].scalar_type();
  // The macro evaluates its arguments twice.
  const auto group = std::make_tuple(group_.name, group_.description);
  const std::string name = collective_name(parameters);
  const auto in_splits = splits_of(calls[0].in, size);
  const auto out_splits = splits_of(calls[0].out, size);
  const int stride = stride_of(group_.global_ranks);
#ifdef RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP
  RECORD_PARAM_COMMS_DATA_WITH_ASYNC_OP(sequence_, group, inputs, outputs, rank, name.c_str(),
                                        elements_in(inputs), elements_in(outputs), dtype, in_splits,
                                        out_splits, group_.global_ranks[0], stride, size, async);
#else
  RECORD_PARAM_COMMS_DATA(sequence_, group, inputs, outputs, rank, name.c_str(),
                          elements_in(inputs), elements_in(outputs), dtype, in_splits, out_splits,
                          group_.global_ranks[0], stride, size);
#endif
  const auto span = std::make_shared<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  if (span->isActive()) {
    // Without this, the profiler would give the span the same parameters.
    const c10::DebugInfoGuard hidden(c10::DebugInfoKind::PARAM_COMMS_INFO, nullptr);
    const std::vector<c10::IValue> shown(any.begin(), any.end());
    const bool from_anybody = type == c10d::OpType::RECVANYSOURCE;
    span->_setAsync();
    span->before(c10::str(group_.backend, ":", name_of(op), from_anybody ? "AnySource" : ""),
                 &shown);
    end_ = at::wrapPropagateTLSState([span] { span->end(); });
  }
  issue();
}

void Profile::around_wait(const std::function<void()>& wait) {
  const auto group = std::make_tuple(group_.name, group_.description);
  const std::vector<int64_t> none;
  RECORD_PARAM_COMMS(sequence_, group, group_.rank, "wait", 0, 0, at::kByte, none, none, -1, -1, 1);
  wait();
}

void Profile::end_span() {
  if (end_) std::call_once(ended_, end_);
}

}  // namespace stretto::adapter
