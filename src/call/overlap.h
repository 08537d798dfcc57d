#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "call/call.h"

namespace stretto::detail {

inline bool overlap(const std::byte* a, std::size_t a_bytes, const std::byte* b,
                    std::size_t b_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(a);
  const auto second = reinterpret_cast<std::uintptr_t>(b);
  return first < second + b_bytes && second < first + a_bytes && a_bytes != 0 && b_bytes != 0;
}

// output_overlaps_input for a call that has no lists of segments.
inline bool overlaps_plainly(Op op, const Call& call, int rank, int size) {
  const BufferList& in = call.in;
  const BufferList& out = call.out;
  const std::size_t element_bytes = size_of(call.signature.dtype);
  const std::size_t in_bytes = in.count * element_bytes * (input_is_per_peer(op) ? size : 1);
  const std::size_t out_bytes = out.count * element_bytes * (output_is_per_peer(op) ? size : 1);
  if (op == Op::kAllReduce && call.residual != nullptr && call.residual != out.data &&
      overlap(call.residual, out_bytes, out.data, out_bytes)) {
    return true;
  }
  const bool own_segment_in_place =
      in.data + (input_is_per_peer(op) ? rank * in.stride_bytes : 0) ==
      out.data + (output_is_per_peer(op) ? rank * out.stride_bytes : 0);
  return (op == Op::kAllToAll || !own_segment_in_place) &&
         overlap(in.data, in_bytes, out.data, out_bytes);
}

// Whether writing the call's output could change input that is yet to be read. The usual in-place
// forms cannot: there, a rank's own segment is the same memory on both sides.
bool output_overlaps_input(const Call& call, int rank, int size);

// A call whose inputs are private copies.
class Snapshot {
 public:
  Snapshot(const Call& call, int size);

  const Call& call() const { return owned_.call; }

 private:
  std::byte* copy(const std::byte* data, std::size_t count);

  OwnedCall owned_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace stretto::detail
