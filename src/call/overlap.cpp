#include "call/overlap.h"

namespace stretto::detail {

bool output_overlaps_input(const Call& call, int rank, int size) {
  const Op op = call.signature.op;
  if (call.in.segments == nullptr && call.out.segments == nullptr)
    return overlaps_plainly(op, call, rank, size);
  const std::size_t element_bytes = size_of(call.signature.dtype);
  const int first_in = input_is_per_peer(op) ? 0 : rank;
  const int first_out = output_is_per_peer(op) ? 0 : rank;
  for (int in = first_in; in < (input_is_per_peer(op) ? size : rank + 1); ++in) {
    for (int out = first_out; out < (output_is_per_peer(op) ? size : rank + 1); ++out) {
      const Segment read = call.in.at(in);
      const Segment written = call.out.at(out);
      if (in == rank && out == rank && read.data == written.data) continue;
      if (overlap(read.data, read.count * element_bytes, written.data,
                  written.count * element_bytes))
        return true;
    }
  }
  return false;
}

Snapshot::Snapshot(const Call& call, int size) : owned_(call, size) {
  if (call.residual != nullptr) owned_.call.residual = copy(call.residual, call.out.count);
  if (call.in.segments == nullptr)
    owned_.call.in.data =
        copy(call.in.data, call.in.count * (input_is_per_peer(call.signature.op) ? size : 1));
  for (Segment& segment : owned_.in_segments) segment.data = copy(segment.data, segment.count);
}

std::byte* Snapshot::copy(const std::byte* data, std::size_t count) {
  return copies_.emplace_back(data, data + count * size_of(owned_.call.signature.dtype)).data();
}

}  // namespace stretto::detail
