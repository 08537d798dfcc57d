#include "collectives/one_hop.h"

namespace stretto::detail {

void OneHop::stage(std::size_t round) {
  Header& header = channel_.next_header();
  if (round == 0) {
    in_place_ =
        !fits_header(bytes_) && expose(bytes_, [&](int rank) { return route_.given_to(rank); });
    header.choices = in_place_ ? Header::kInputInPlace : 0;
    if (has_factor()) header.details.factor = call_.factor;
  }
  if (in_place_) return;
  const int me = channel_.rank();
  const std::size_t offset = round * cell_bytes_;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    if (rank == me || !route_.gives_to(rank)) continue;
    const Piece piece = call_.in.at(rank);
    if (const std::size_t bytes = part(piece.count * element_bytes_, offset, cell_bytes_)) {
      const std::size_t at = cell_index(me, rank) * cell_bytes_;
      std::byte* cells =
          fits_header(bytes_) ? header.payload.data() : channel_.next_buffer(at + bytes);
      copy(cells + at, piece.data + offset, bytes);
    }
    if (!deals_) break;
  }
}

void OneHop::read_headers() {
  for (int rank = 0; rank < channel_.size(); ++rank) {
    const std::size_t bytes = channel_.header(rank).count * element_bytes_;
    const bool wanted = rank != channel_.rank() && route_.taken_from(rank).count != 0;
    channel_.sources[rank] = {.input = wanted ? exposed_by(rank) : nullptr,
                              .bytes = bytes,
                              .cell_bytes = bytes == bytes_ ? cell_bytes_ : cell_for(bytes)};
  }
}

}  // namespace stretto::detail
