#pragma once

#include <cstddef>

#include "call/call.h"
#include "call/overlap.h"
#include "kernels/copy.h"
#include "transport/shm/channel.h"

namespace stretto::detail {

// What the paths for small calls have in common. The operation and the group's size are arguments
// so that a caller can pass constants.

inline bool has_plain_arguments(const Call& call) {
  return call.in.segments == nullptr && call.out.segments == nullptr &&
         call.signature.reduction != ReduceOp::kPremulSum;
}

// Whether a call with plain arguments takes one round, and needs no copy of its input.
inline bool is_small(const Channel& channel, const Call& call, Op op, int size, std::size_t bytes) {
  const bool sums_whole_inputs = reduces(op) && !input_is_per_peer(op);
  return bytes <= (sums_whole_inputs ? channel.small_sum_bytes : channel.small_bytes) &&
         !overlaps_plainly(op, call, channel.rank(), size);
}

inline std::byte* plain_segment(const BufferList& side, int rank) {
  return side.data + rank * side.stride_bytes;
}

// Writes a small call's output. `cell_from(peer)` gives what that peer has staged for this rank.
template <class CellFrom>
void write_small_output(Channel& channel, const Call& call, Signature signature, int size,
                        std::size_t count, CellFrom cell_from) {
  const int me = channel.rank();
  const auto cell = [&](int rank) -> const std::byte* {
    return rank == me ? plain_segment(call.in, me) : cell_from(rank);
  };
  if (!reduces(signature.op)) {
    for (int rank = 0; rank < size; ++rank) {
      std::byte* const out = plain_segment(call.out, rank);
      if (flows(signature, rank, me) && out != cell(rank)) {
        copy_into_cache(out, cell(rank), count * size_of(signature.dtype));
      }
    }
  } else if (flows(signature, me, me)) {
    for (int rank = 0; rank < size; ++rank) channel.operands[rank] = cell(rank);
    const ReduceKernel kernel = reduce_kernel(signature.dtype, signature.reduction);
    kernel({call.out.data, channel.operands.data(), size, nullptr, call.residual}, 0, count);
  }
}

}  // namespace stretto::detail
