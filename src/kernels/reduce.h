#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>

#include "base/dtype.h"
#include "stretto/export.h"
#include "stretto/types.h"

namespace stretto::detail {

// out[i] = sources[0][i] op sources[1][i] op ..., in that order. `out` may be one of the sources
// or the residual, but may not overlap them otherwise.
struct ReduceArgs {
  std::byte* out = nullptr;
  const std::byte* const* sources = nullptr;
  int source_count = 0;
  const double* factors = nullptr;      // For kPremulSum: one for each source.
  const std::byte* residual = nullptr;  // For kSum: added after the sum has been rounded.
  int divisor = 0;        // For kAvg, where the sources are partial sums. Zero means their number.
  std::size_t ahead = 0;  // If not zero, `out` is prefetched this many bytes further on.
};

// Works on the elements from `begin` up to `end`.
using ReduceKernel = void (*)(const ReduceArgs& args, std::size_t begin, std::size_t end);

struct InstructionSet {
  std::string_view name;
  // The dtype and the reduction must satisfy can_reduce.
  ReduceKernel (*kernel)(DType dtype, ReduceOp op);
};

// The instruction sets that this CPU can run, the best first. All give the same bits.
STRETTO_API std::span<const InstructionSet> instruction_sets();

// The kernels of the best instruction set. The table is filled when the library is loaded.
using KernelTable = std::array<std::array<ReduceKernel, kReduceOps.size()>, kDTypes.size()>;
[[gnu::visibility("hidden")]] extern const KernelTable kBestKernels;

inline ReduceKernel reduce_kernel(DType dtype, ReduceOp op) {
  return kBestKernels[static_cast<std::size_t>(dtype)][static_cast<std::size_t>(op)];
}

}  // namespace stretto::detail
