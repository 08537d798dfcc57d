#include "torch/sparse.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include <array>

#include "base/errors.h"
#include "torch/plan.h"

namespace stretto::adapter {
namespace {

struct SparseShape {
  static constexpr int kMaxDimensions = 13;

  at::IntArrayRef sizes() const { return {extents.data(), static_cast<std::size_t>(dimensions)}; }

  int64_t entries = 0;
  int64_t sparse_dimensions = 0;
  int64_t dimensions = 0;
  std::array<int64_t, kMaxDimensions> extents{};
};

// Three all-gathers: shapes, indices, values.
class SparseAllReduceCalls final : public detail::CallSequence {
 public:
  SparseAllReduceCalls(at::Tensor tensor, ReduceOp op, std::vector<int> global_ranks,
                       detail::Duration timeout)
      : tensor_(std::move(tensor)),
        op_(op),
        global_ranks_(std::move(global_ranks)),
        shapes_(global_ranks_.size()) {
    constexpr std::size_t kWords = sizeof(SparseShape) / sizeof(int64_t);
    call_ = detail::Call(signature(DType::kInt64, detail::Signature::kMoreFollow),
                         detail::BufferList::single(&shape_, kWords),
                         detail::BufferList::strided(shapes_.data(), kWords, sizeof(SparseShape)));
    call_.timeout = timeout;
  }

  const detail::Call* first() const override { return &call_; }

  const detail::Call* next() override {
    const BareDispatch bare;
    switch (step_++) {
      case 0:
        return gather_shapes();
      case 1:
        check_shapes();
        return gather(indices_, all_indices_, detail::Signature::kMoreFollow);
      case 2:
        return gather(values_, all_values_, 0);
      default:
        sum();
        return nullptr;
    }
  }

 private:
  const detail::Call* gather_shapes() {
    // The old tensors are kept, so that a thread of the program's frees them.
    replaced_ = {tensor_._indices(), tensor_._values()};
    indices_ = tensor_._indices().t().contiguous();
    values_ = tensor_._values().contiguous();
    shape_ = {.entries = tensor_._nnz(),
              .sparse_dimensions = tensor_.sparse_dim(),
              .dimensions = tensor_.dim()};
    std::ranges::copy(tensor_.sizes(), shape_.extents.begin());
    return &call_;
  }

  void check_shapes() const {
    const auto tell = [&](std::size_t rank) {
      return detail::cat("rank ", global_ranks_[rank], " has shape ", shapes_[rank].sizes(),
                         " with ", shapes_[rank].sparse_dimensions, " sparse dimensions");
    };
    for (std::size_t rank = 1; rank < shapes_.size(); ++rank) {
      if (shapes_[rank].sizes() != shapes_[0].sizes() ||
          shapes_[rank].sparse_dimensions != shapes_[0].sparse_dimensions) {
        throw Error(ErrorKind::kMismatch,
                    detail::cat("in a sparse all_reduce, ", tell(rank), ", but ", tell(0)));
      }
    }
  }

  // `own` has a row for each entry.
  const detail::Call* gather(const at::Tensor& own, at::Tensor& all, std::uint8_t flags) {
    std::vector<int64_t> sizes = own.sizes().vec();
    sizes[0] = 0;
    for (const SparseShape& shape : shapes_) sizes[0] += shape.entries;
    all = at::empty(sizes, own.options());
    const std::size_t row = sizes[0] > 0 ? all.numel() / sizes[0] : 0;
    segments_.clear();
    auto* next = static_cast<std::byte*>(all.data_ptr());
    for (const SparseShape& shape : shapes_) {
      segments_.push_back({next, shape.entries * row});
      next += segments_.back().count * all.itemsize();
    }
    const detail::Duration timeout = call_.timeout;
    call_ = detail::Call(signature(dtype_of(own), flags),
                         detail::BufferList::single(own.const_data_ptr(), own.numel()),
                         detail::BufferList::listed(segments_));
    call_.timeout = timeout;
    return &call_;
  }

  detail::Signature signature(DType dtype, std::uint8_t flags) const {
    flags |= detail::Signature::kSparse;
    return {.op = detail::Op::kAllGather, .dtype = dtype, .reduction = op_, .flags = flags};
  }

  void sum() {
    const at::ScalarType type = tensor_.scalar_type();
    const at::Tensor wide = all_values_.to(at::toOpMathType(type));
    const at::Tensor total = at::_sparse_coo_tensor_unsafe(all_indices_.t(), wide, tensor_.sizes(),
                                                           wide.options().layout(at::kSparse))
                                 .coalesce();
    if (op_ == ReduceOp::kAvg) total._values().div_(static_cast<double>(shapes_.size()));
    tensor_.copy_(at::_sparse_coo_tensor_unsafe(total._indices(), total._values().to(type),
                                                tensor_.sizes(), tensor_.options(), true));
  }

  at::Tensor tensor_;
  ReduceOp op_;
  std::vector<int> global_ranks_;
  SparseShape shape_;
  std::vector<SparseShape> shapes_;
  std::array<at::Tensor, 2> replaced_;
  at::Tensor indices_;
  at::Tensor values_;
  at::Tensor all_indices_;
  at::Tensor all_values_;
  std::vector<detail::Segment> segments_;
  detail::Call call_;
  int step_ = 0;
};

}  // namespace

std::unique_ptr<detail::CallSequence> sparse_all_reduce(const at::Tensor& tensor, ReduceOp op,
                                                        std::vector<int> global_ranks,
                                                        detail::Duration timeout) {
  if (!tensor.is_cpu())
    detail::reject("all_reduce: a sparse tensor must be on the CPU, not on ", tensor.device());
  const bool fractional = tensor.is_floating_point() || tensor.is_complex();
  if ((op != ReduceOp::kSum && (op != ReduceOp::kAvg || !fractional)) ||
      !detail::can_reduce(dtype_of(tensor), op)) {
    detail::reject("all_reduce: the reduction ", detail::name_of(op), " is not defined for sparse ",
                   detail::name_of(dtype_of(tensor)));
  }
  if (tensor.dim() > SparseShape::kMaxDimensions) {
    detail::reject("all_reduce: a sparse tensor may have ", SparseShape::kMaxDimensions,
                   " dimensions, not ", tensor.dim());
  }
  return std::make_unique<SparseAllReduceCalls>(tensor, op, std::move(global_ranks), timeout);
}

}  // namespace stretto::adapter
