#include "collectives/overlap.h"

namespace stretto::detail {

bool output_overlaps_input(const Call& call, int rank, int size) {
  const Op op = call.signature.op;
  if (call.in.pieces == nullptr && call.out.pieces == nullptr)
    return overlaps_plainly(op, call, rank, size);
  const std::size_t element_bytes = size_of(call.signature.dtype);
  const int first_in = deals(op) ? 0 : rank;
  const int first_out = collects(op) ? 0 : rank;
  for (int in = first_in; in < (deals(op) ? size : rank + 1); ++in) {
    for (int out = first_out; out < (collects(op) ? size : rank + 1); ++out) {
      const Piece read = call.in.at(in);
      const Piece written = call.out.at(out);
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
  if (call.in.pieces == nullptr)
    owned_.call.in.data = copy(call.in.data, call.in.count * (deals(call.signature.op) ? size : 1));
  for (Piece& piece : owned_.in_pieces) piece.data = copy(piece.data, piece.count);
}

std::byte* Snapshot::copy(const std::byte* data, std::size_t count) {
  return copies_.emplace_back(data, data + count * size_of(owned_.call.signature.dtype)).data();
}

}  // namespace stretto::detail
