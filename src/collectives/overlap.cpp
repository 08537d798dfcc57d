#include "collectives/overlap.h"

#include <cstdint>

namespace stretto::detail {
namespace {

bool overlap(Piece a, Piece b, std::size_t element_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data);
  const auto second = reinterpret_cast<std::uintptr_t>(b.data);
  return a.count != 0 && b.count != 0 && first < second + b.count * element_bytes &&
         second < first + a.count * element_bytes;
}

Piece whole(const Side& side, int size) {
  return {side.data, side.stride_bytes != 0 ? side.count * size : side.count};
}

}  // namespace

bool output_overlaps_input(const Call& call, int rank, int size) {
  const Op op = call.signature.op;
  const std::size_t element_bytes = size_of(call.signature.dtype);
  if (call.residual != nullptr && call.residual != call.out.data &&
      overlap(Side::single(call.residual, call.out.count).at(0), call.out.at(0), element_bytes)) {
    return true;
  }
  const bool own_piece_in_place = call.in.at(rank).data == call.out.at(rank).data;
  if (call.in.pieces.empty() && call.out.pieces.empty()) {
    return (op == Op::kAllToAll || !own_piece_in_place) &&
           overlap(whole(call.in, size), whole(call.out, size), element_bytes);
  }
  const int first_in = deals(op) ? 0 : rank;
  const int first_out = collects(op) ? 0 : rank;
  for (int in = first_in; in < (deals(op) ? size : rank + 1); ++in) {
    for (int out = first_out; out < (collects(op) ? size : rank + 1); ++out) {
      if (in == rank && out == rank && own_piece_in_place) continue;
      if (overlap(call.in.at(in), call.out.at(out), element_bytes)) return true;
    }
  }
  return false;
}

Snapshot::Snapshot(const Call& call, int size) : call_(call) {
  if (call.residual != nullptr) call_.residual = copy(call.residual, call.out.count);
  if (call.in.pieces.empty()) call_.in.data = copy(call.in.data, whole(call.in, size).count);
  for (Piece& piece : call_.in.pieces) piece.data = copy(piece.data, piece.count);
}

std::byte* Snapshot::copy(const std::byte* data, std::size_t count) {
  return copies_.emplace_back(data, data + count * size_of(call_.signature.dtype)).data();
}

}  // namespace stretto::detail
