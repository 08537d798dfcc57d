#include "collectives/one_hop.h"

namespace stretto::detail {

void OneHop::stage(std::size_t round) {
  if (round == 0) {
    in_place_ = !cells_.in_header &&
                expose(cells_.piece_bytes, [&](int rank) { return route_.given_to(rank); });
    Header& header = channel_.next_header();
    header.choices = in_place_ ? Header::kInputInPlace : 0;
    if (has_factor()) header.details.factor = call_.factor;
  }
  if (in_place_) return;
  // From its third round on, a one-way call writes over lines that only its takers have read.
  const bool refills = round >= 2 && has_root(call_.signature.op);
  const std::size_t offset = round * cells_.cell_bytes;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    if (rank == channel_.rank() || !route_.gives_to(rank)) continue;
    const Piece piece = call_.in.at(rank);
    if (const std::size_t bytes = part(piece.count * element_bytes_, offset, cells_.cell_bytes)) {
      std::byte* const cell = cells_.to(channel_, rank, bytes);
      if (refills) {
        copy(cell, piece.data + offset, bytes, channel_.staging);
      } else {
        copy(cell, piece.data + offset, bytes);
      }
    }
    if (!cells_.dealt) break;
  }
}

void OneHop::read_headers() {
  for (int rank = 0; rank < channel_.size(); ++rank) {
    Channel::Source& source = channel_.sources[rank];
    source = {.bytes = channel_.header(rank).count * element_bytes_};
    if (route_.taken_from(rank).count == 0) continue;
    source.input = rank == channel_.rank() ? call_.in.at(rank).data : exposed_by(rank);
  }
}

}  // namespace stretto::detail
