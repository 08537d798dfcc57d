#pragma once

// A reduction in stages: within each host, and then over the hosts.

#include <span>

#include "call/call.h"
#include "kernels/reduce.h"

namespace stretto::detail {

class StagedReduction {
 public:
  StagedReduction(const Call& call, int size) : call_(call), size_(size) {}

  // The mean of integers must be exact, and a partial sum in their own dtype could overflow.
  bool needs_all_inputs() const {
    return reduces(call_.signature.op) && op() == ReduceOp::kAvg &&
           info(dtype()).category == Category::kInteger;
  }

  // The reduction that the first stage applies to the inputs. A mean of float16 is scaled first,
  // because the sum might overflow.
  Reduction first() const {
    if (scales_first()) return {ReduceOp::kPremulSum, 1.0 / size_};
    return {op() == ReduceOp::kAvg ? ReduceOp::kSum : op(), call_.factor};
  }

  // Whether the first stage multiplies the inputs. If not, an input can serve as a partial result
  // unchanged.
  bool scales_inputs() const { return first().op == ReduceOp::kPremulSum; }

  void begin(std::byte* out, const std::byte* in, std::size_t count) const {
    const Reduction reduction = first();
    reduce_kernel(dtype(), reduction.op)({out, &in, 1, &reduction.factor}, 0, count);
  }

  // Combines partial results. The `last` stage divides for a mean.
  void combine(std::byte* out, std::span<const std::byte* const> parts, std::size_t count,
               bool last) const {
    const bool sums =
        op() == ReduceOp::kPremulSum || (op() == ReduceOp::kAvg && (!last || scales_first()));
    const ReduceArgs args = {.out = out,
                             .sources = parts.data(),
                             .source_count = static_cast<int>(parts.size()),
                             .divisor = size_};
    reduce_kernel(dtype(), sums ? ReduceOp::kSum : op())(args, 0, count);
  }

  // Writes the result to the output, from this element on, with the residual if there is one.
  void deliver(const std::byte* result, std::size_t first, std::size_t count) const {
    const std::size_t offset = first * size_of(dtype());
    if (call_.residual == nullptr) {
      std::copy_n(result, count * size_of(dtype()), call_.out.data + offset);
      return;
    }
    reduce_kernel(dtype(), ReduceOp::kSum)(
        {call_.out.data + offset, &result, 1, nullptr, call_.residual + offset}, 0, count);
  }

 private:
  ReduceOp op() const { return call_.signature.reduction; }
  DType dtype() const { return call_.signature.dtype; }
  bool scales_first() const {
    return op() == ReduceOp::kAvg && (dtype() == DType::kFloat16 || dtype() == DType::kComplex32);
  }

  const Call& call_;
  int size_;
};

}  // namespace stretto::detail
