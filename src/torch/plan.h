#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <chrono>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "call/call.h"

namespace stretto::adapter {

DType dtype_of(at::ScalarType type);
inline DType dtype_of(const at::Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

ReduceOp reduce_op_of(const c10d::ReduceOp& op);

// Whether a dense tensor's memory holds just its values, in row-major order.
inline bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// As `to.copy_(from)`, for any one dtype, and without changing a bit.
void copy_values(const at::Tensor& to, const at::Tensor& from);

// How the program has asked for a call to be made.
struct CallMode {
  CallMode(bool async) : async(async) {}
  template <class CallOptions>
  CallMode(const CallOptions& options) : async(options.asyncOp), timeout(options.timeout) {}

  bool async;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
};

// Lets ATen compute on whichever thread advances a call, unseen by that thread's autograd, autocast
// or Python modes.
class BareDispatch {
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set};
};

// Turns the tensors of one torch.distributed call into Calls on contiguous memory. A tensor means
// its logical values in row-major order, so any other layout goes through a temporary, which is
// filled when the call's turn comes and emptied when it ends.
class Plan {
 public:
  enum class Use : std::uint8_t { kRead, kWrite, kBoth };

  explicit Plan(detail::Op op) : op_(op) {}

  detail::Op op() const { return op_; }

  // Starts the next Call, on tensors of this one's dtype.
  detail::Call& add(const at::Tensor& like);
  detail::Call& add_barrier() { return calls_.emplace_back(); }

  // These make the input or the output of the last Call added. The tensors must outlive the plan or
  // its call sequence.
  detail::BufferList single(const at::Tensor& tensor, Use use);
  // A list with one tensor for each rank.
  detail::BufferList list(const std::vector<at::Tensor>& tensors, Use use, int size);
  // A tensor with `count` elements for each rank.
  detail::BufferList parts(const at::Tensor& tensor, Use use, std::size_t count, int size);
  // A tensor with these numbers of rows for each rank; no splits means equal ones.
  detail::BufferList rows(const at::Tensor& tensor, Use use, const std::vector<int64_t>& splits,
                          int size);

  void set_timeout(detail::Duration timeout) {
    for (detail::Call& call : calls_) call.timeout = timeout;
  }

  // Throws unless the Calls are valid for this rank.
  void validate(int rank, int size) const;
  // The only Call, if it needs no temporary.
  const detail::Call* plain_call() const {
    return calls_.size() == 1 && packings_.empty() ? calls_.data() : nullptr;
  }

  // Adds a tensor to those that Work::result returns. Outputs are added anyway; this is for a
  // tensor that this rank only reads.
  void report(const at::Tensor& tensor) { results_.push_back(&tensor); }
  std::vector<at::Tensor> results() const;

  // For the profiler and the record. kRead means the inputs, and kWrite the outputs.
  std::span<const detail::Call> calls() const { return {calls_.data(), calls_.size()}; }
  std::vector<at::Tensor> tensors(Use wanted) const;
  at::IntArrayRef first_shape(Use wanted) const;

  std::unique_ptr<detail::CallSequence> into_call_sequence() &&;

 private:
  class TensorCalls;

  // Copies between a strided tensor and its temporary. The user's tensor is described by plain
  // data, so that no thread of ours touches a tensor that Python knows.
  struct Packing {
    at::Tensor temporary;
    void* data = nullptr;
    std::vector<int64_t> strides;
    bool conjugate = false;
    bool negative = false;
    Use use = Use::kRead;

    void copy(bool into_temporary) const;
  };

  detail::Segment segment(const at::Tensor& tensor, Use use);

  detail::Op op_;
  at::ScalarType type_ = at::ScalarType::Undefined;
  c10::SmallVector<detail::Call, 1> calls_;
  c10::SmallVector<std::pair<const at::Tensor*, Use>, 4> tensors_;
  c10::SmallVector<const at::Tensor*, 4> results_;
  std::vector<Packing> packings_;
  std::vector<std::vector<detail::Segment>> lists_;
};

}  // namespace stretto::adapter
