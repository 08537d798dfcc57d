#include "collectives/one_hop.h"

namespace stretto::detail {

bool Move::collect(std::size_t round) {
  if (round == 0) read_headers();
  bool last = true;
  // Each rank starts with its own piece, which staging has just pulled into its cache, and so goes
  // on to another peer than the others do.
  for (int i = 0, rank = channel_.rank(); i < channel_.size(); ++i, ++rank) {
    if (rank == channel_.size()) rank = 0;
    const Channel::Source& source = channel_.sources[rank];
    const std::size_t offset = round * source.cell_bytes;
    last &= offset + source.cell_bytes >= source.bytes;
    const Piece piece = route_.taken_from(rank);
    const std::size_t bytes = part(piece.count * element_bytes_, offset, source.cell_bytes);
    if (bytes == 0) continue;
    const std::byte* cell = cell_from(rank, round);
    if (cell != piece.data + offset) copy(piece.data + offset, cell, bytes);
  }
  return last;
}

}  // namespace stretto::detail
