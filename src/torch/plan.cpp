#include "torch/plan.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "base/errors.h"

namespace stretto::adapter {

using detail::BufferList;
using detail::Call;
using detail::name_of;
using detail::reject;
using detail::Segment;

DType dtype_of(at::ScalarType type) {
  using enum at::ScalarType;
  // clang-format off
  switch (type) {
    case Bool: return DType::kBool;
    case Char: return DType::kInt8;
    case Short: return DType::kInt16;
    case Int: return DType::kInt32;
    case Long: return DType::kInt64;
    case Byte: return DType::kUInt8;
    case UInt16: return DType::kUInt16;
    case UInt32: return DType::kUInt32;
    case UInt64: return DType::kUInt64;
    case Half: return DType::kFloat16;
    case BFloat16: return DType::kBFloat16;
    case Float: return DType::kFloat32;
    case Double: return DType::kFloat64;
    case ComplexHalf: return DType::kComplex32;
    case ComplexFloat: return DType::kComplex64;
    case ComplexDouble: return DType::kComplex128;
    case Float8_e4m3fn: return DType::kFloat8E4M3FN;
    case Float8_e4m3fnuz: return DType::kFloat8E4M3FNUZ;
    case Float8_e5m2: return DType::kFloat8E5M2;
    case Float8_e5m2fnuz: return DType::kFloat8E5M2FNUZ;
    case Float8_e8m0fnu: return DType::kFloat8E8M0FNU;
    default: break;
  }
  // clang-format on
  for (const DType bits : {DType::kBits8, DType::kBits16, DType::kBits32}) {
    if (detail::size_of(bits) == c10::elementSize(type)) return bits;
  }
  reject("tensors of dtype ", type, " are not supported");
}

ReduceOp reduce_op_of(const c10d::ReduceOp& op) {
  // The two enumerations have the same order.
  static_assert(static_cast<int>(ReduceOp::kBitAnd) == c10d::ReduceOp::BAND &&
                static_cast<int>(ReduceOp::kPremulSum) == c10d::ReduceOp::PREMUL_SUM);
  if (op.op_ > c10d::ReduceOp::PREMUL_SUM) reject("unknown reduction ", int{op.op_});
  return static_cast<ReduceOp>(op.op_);
}

// It copies the elements as integers where possible, since `copy_` does not take every dtype.
void copy_values(const at::Tensor& to, const at::Tensor& from) {
  const bool is_lazy = to.is_conj() || to.is_neg() || from.is_conj() || from.is_neg();
  for (const auto integer : {at::kByte, at::kShort, at::kInt, at::kLong}) {
    if (is_lazy || c10::elementSize(integer) != to.itemsize()) continue;
    to.view(integer).copy_(from.view(integer));
    return;
  }
  to.copy_(from);
}

// It holds each tensor's storage as well, because `x.data = ...` makes a tensor let go of that.
// Nothing can keep a storage's memory through `resize_`, so that is detected instead.
class Plan::TensorCalls final : public detail::CallSequence, private detail::BufferGuard {
 public:
  explicit TensorCalls(Plan& plan)
      : calls_(std::move(plan.calls_)),
        packings_(std::move(plan.packings_)),
        lists_(std::move(plan.lists_)) {
    for (const auto& [tensor, use] : plan.tensors_) {
      if (tensor->numel() == 0) continue;
      held_.push_back({*tensor, tensor->storage(), tensor->storage().data()});
    }
    for (Call& call : calls_) call.guard = this;
  }

  const Call* first() const override { return calls_.empty() ? nullptr : calls_.data(); }

  const Call* next() override {
    if (next_ == 0 || next_ == calls_.size()) check();
    for (const Packing& packing : packings_) {
      if (next_ == 0 && packing.use != Use::kWrite) packing.copy(true);
      if (next_ == calls_.size() && packing.use != Use::kRead) packing.copy(false);
    }
    return next_ < calls_.size() ? &calls_[next_++] : nullptr;
  }

  std::span<const Call> upcoming() const override { return {calls_.begin() + next_, calls_.end()}; }
  bool only_lists_calls() const override { return packings_.empty(); }

 private:
  struct Held {
    at::Tensor tensor;
    c10::Storage storage;
    const void* data;  // Where the storage's memory was when the call was issued.
  };

  void check() const override {
    for (const Held& held : held_) {
      if (held.storage.data() == held.data) continue;
      throw Error(ErrorKind::kAborted,
                  "a tensor's storage was resized or freed while the call was in flight");
    }
  }

  c10::SmallVector<Call, 1> calls_;
  std::vector<Packing> packings_;
  std::vector<std::vector<Segment>> lists_;
  c10::SmallVector<Held, 2> held_;
  std::size_t next_ = 0;
};

void Plan::Packing::copy(bool into_temporary) const {
  const BareDispatch bare;
  const at::Tensor strided = at::from_blob(data, temporary.sizes(), strides, temporary.options());
  strided._set_conj(conjugate);
  strided._set_neg(negative);
  if (into_temporary) {
    copy_values(temporary, strided);
  } else {
    copy_values(strided, temporary);
  }
}

Call& Plan::add(const at::Tensor& like) {
  if (!calls_.empty()) calls_.back().signature.flags |= detail::Signature::kMoreFollow;
  type_ = like.scalar_type();
  return calls_.emplace_back(detail::Signature{.op = op_, .dtype = dtype_of(like)});
}

Segment Plan::segment(const at::Tensor& tensor, Use use) {
  if (!tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.is_quantized() ||
      tensor.is_nested()) {
    reject(name_of(op_), ": needs dense tensors on the CPU, not ",
           tensor.is_nested() ? "nested " : "", tensor.toString(), " on ", tensor.device(),
           tensor.is_cpu() ? ""
                           : ". A group takes those of a GPU only if it is made as \"stretto\", "
                             "and all its ranks see one");
  }
  if (tensor.scalar_type() != type_) {
    reject(name_of(op_), ": the tensors must have one dtype, but there are ",
           name_of(calls_.back().signature.dtype), " and ", name_of(dtype_of(tensor)));
  }
  tensors_.emplace_back(&tensor, use);
  if (use != Use::kRead) report(tensor);
  const auto count = static_cast<std::size_t>(tensor.numel());
  if (count == 0) return {};
  if (tensor.storage().nbytes() == 0) {
    reject(name_of(op_), ": a tensor of shape ", tensor.sizes(),
           " has no memory; its storage was freed");
  }
  void* data =
      use == Use::kRead ? const_cast<void*>(tensor.const_data_ptr()) : tensor.mutable_data_ptr();
  if (is_plain_memory(tensor)) return {static_cast<std::byte*>(data), count};
  if (use != Use::kRead && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    reject(name_of(op_), ": cannot write to a tensor whose elements share memory (shape ",
           tensor.sizes(), ", strides ", tensor.strides(), "); clone it first");
  }
  const BareDispatch bare;
  packings_.push_back({at::empty(tensor.sizes(), tensor.options()), data, tensor.strides().vec(),
                       tensor.is_conj(), tensor.is_neg(), use});
  return {static_cast<std::byte*>(packings_.back().temporary.data_ptr()), count};
}

BufferList Plan::single(const at::Tensor& tensor, Use use) {
  const Segment whole = segment(tensor, use);
  return BufferList::single(whole.data, whole.count);
}

BufferList Plan::list(const std::vector<at::Tensor>& tensors, Use use, int size) {
  if (std::ssize(tensors) != size) {
    reject(name_of(op_), ": the list has ", tensors.size(), " tensors, but the group has ", size,
           " ranks");
  }
  std::vector<Segment> segments;
  segments.reserve(size);
  for (const at::Tensor& tensor : tensors) segments.push_back(segment(tensor, use));
  return BufferList::listed(lists_.emplace_back(std::move(segments)));
}

BufferList Plan::parts(const at::Tensor& tensor, Use use, std::size_t count, int size) {
  const Segment whole = segment(tensor, use);
  if (whole.count != count * size) {
    reject(name_of(op_), use == Use::kRead ? ": the input has " : ": the output has ", whole.count,
           " elements, but needs ", count, " for each of ", size, " ranks");
  }
  return BufferList::strided(whole.data, count, count * tensor.itemsize());
}

BufferList Plan::rows(const at::Tensor& tensor, Use use, const std::vector<int64_t>& splits,
                      int size) {
  const char* which = use == Use::kRead ? "input" : "output";
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (splits.empty()) {
    if (rows % size != 0) {
      reject("all_to_all: the ", which, "'s ", rows, " rows do not divide among ", size, " ranks");
    }
    return parts(tensor, use, tensor.numel() / size, size);
  }
  __int128_t total = 0;
  for (const int64_t split : splits) total += split;
  if (std::ssize(splits) != size || total != rows || std::ranges::min(splits) < 0) {
    reject("all_to_all: the ", which, " splits ", at::IntArrayRef(splits), " must be ", size,
           " counts that add up to the ", which, "'s ", rows, " rows");
  }
  std::byte* next = segment(tensor, use).data;
  std::vector<Segment> segments;
  segments.reserve(size);
  for (const int64_t split : splits) {
    segments.push_back(
        {next, static_cast<std::size_t>(rows > 0 ? tensor.numel() / rows * split : 0)});
    next += segments.back().count * tensor.itemsize();
  }
  return BufferList::listed(lists_.emplace_back(std::move(segments)));
}

void Plan::validate(int rank, int size) const {
  for (const Call& call : calls_) {
    detail::validate(call, size);
    const bool rooted = has_root(op_);
    if (is_transfer(op_) || (rooted && call.signature.root != rank)) continue;
    const std::size_t given = call.in.at(rank).count;
    const std::size_t taken = call.out.at(rank).count;
    if (given != taken) {
      reject(name_of(op_), ": this rank's own part has ", given, " elements in the input, but ",
             taken, " in the output");
    }
  }
}

std::vector<at::Tensor> Plan::results() const {
  std::vector<at::Tensor> results;
  results.reserve(results_.size());
  for (const at::Tensor* tensor : results_) results.push_back(*tensor);
  return results;
}

std::vector<at::Tensor> Plan::tensors(Use wanted) const {
  std::vector<at::Tensor> found;
  for (const auto& [tensor, use] : tensors_) {
    if (use == wanted || use == Use::kBoth || op_ == detail::Op::kBroadcast)
      found.push_back(*tensor);
  }
  return found;
}

at::IntArrayRef Plan::first_shape(Use wanted) const {
  for (const auto& [tensor, use] : tensors_) {
    if (use == wanted || use == Use::kBoth) return tensor->sizes();
  }
  return {};
}

std::unique_ptr<detail::CallSequence> Plan::into_call_sequence() && {
  return std::make_unique<TensorCalls>(*this);
}

}  // namespace stretto::adapter
