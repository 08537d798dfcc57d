// Chooses the loop for a dtype, a reduction and this CPU.
#include "kernels/reduce.h"

#include <array>
#include <vector>

#include "base/dtype.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce.cpp"
#include <hwy/foreach_target.h>

#include "kernels/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stretto::detail::HWY_NAMESPACE {
namespace {

using enum ReduceOp;

ReduceKernel bool_kernel(ReduceOp op) {
  using Bytes = Plain<std::uint8_t>;
  if (op == kBitXor) return reduce_lanewise<Bytes, kBitXor>;
  if (op == kSum || op == kMax || op == kBitOr) return reduce_lanewise<Bytes, kBitOr>;
  return reduce_lanewise<Bytes, kBitAnd>;
}

template <class T>
ReduceKernel integer_kernel(ReduceOp op) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  switch (op) {
    case kAvg:
      return reduce_integers<T, kAvg>;
    case kProduct:
      if constexpr (sizeof(T) == 1) {
        return reduce_integers<std::uint8_t, kProduct>;
      } else {
        return reduce_lanewise<Wrapping, kProduct>;
      }
    case kMin:
      return reduce_lanewise<Plain<T>, kMin>;
    case kMax:
      return reduce_lanewise<Plain<T>, kMax>;
    case kBitAnd:
      return reduce_lanewise<Wrapping, kBitAnd>;
    case kBitOr:
      return reduce_lanewise<Wrapping, kBitOr>;
    case kBitXor:
      return reduce_lanewise<Wrapping, kBitXor>;
    default:
      return reduce_lanewise<Wrapping, kSum>;
  }
}

template <class Format, int kParts>
ReduceKernel sum_kernel(ReduceOp op) {
  if (op == kAvg) return reduce_lanewise<Format, kAvg, kParts>;
  if (op == kPremulSum) return reduce_lanewise<Format, kPremulSum, kParts>;
  return reduce_lanewise<Format, kSum, kParts>;
}

template <class Format>
ReduceKernel float_kernel(ReduceOp op) {
  if (op == kProduct) return reduce_lanewise<Format, kProduct>;
  if (op == kMin) return reduce_lanewise<Format, kMin>;
  if (op == kMax) return reduce_lanewise<Format, kMax>;
  return sum_kernel<Format, 1>(op);
}

template <class Format>
ReduceKernel complex_kernel(ReduceOp op) {
  return op == kProduct ? complex_product<Format> : sum_kernel<Format, 2>(op);
}

[[maybe_unused]] ReduceKernel kernel(DType dtype, ReduceOp op) {
  // In the order of DType.
  constexpr std::array kChoosers = {
      bool_kernel,
      integer_kernel<std::int8_t>,
      integer_kernel<std::int16_t>,
      integer_kernel<std::int32_t>,
      integer_kernel<std::int64_t>,
      integer_kernel<std::uint8_t>,
      integer_kernel<std::uint16_t>,
      integer_kernel<std::uint32_t>,
      integer_kernel<std::uint64_t>,
      float_kernel<Float16>,
      float_kernel<BFloat16>,
      float_kernel<Plain<float>>,
      float_kernel<Plain<double>>,
      complex_kernel<Float16>,
      complex_kernel<Plain<float>>,
      complex_kernel<Plain<double>>,
  };
  return kChoosers.at(static_cast<std::size_t>(dtype))(op);
}

}  // namespace
}  // namespace stretto::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace stretto::detail {
namespace {

std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> sets;
  STRETTO_FOR_EACH_TARGET(
      kernel, [&](std::string_view name, auto chooser) { sets.push_back({name, chooser}); });
  return sets;
}

KernelTable best_kernels() {
  KernelTable table{};
  for (std::size_t type = 0; type < kDTypes.size(); ++type) {
    for (std::size_t index = 0; index < kReduceOps.size(); ++index) {
      const auto dtype = static_cast<DType>(type);
      const auto op = static_cast<ReduceOp>(index);
      if (can_reduce(dtype, op)) table[type][index] = instruction_sets()[0].kernel(dtype, op);
    }
  }
  return table;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = find_instruction_sets();
  return sets;
}

const KernelTable kBestKernels = best_kernels();

}  // namespace stretto::detail

#endif
