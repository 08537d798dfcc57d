#include "coll/shm/direct.h"

namespace stretto::detail {

bool CopyCollective::collect(std::size_t round) {
  if (round == 0) read_headers();
  bool last = true;
  // Each rank starts with its own segment, which staging has just pulled into its cache. That also
  // makes the ranks read from different peers at any one time.
  for (int i = 0, rank = channel_.rank(); i < channel_.size(); ++i, ++rank) {
    if (rank == channel_.size()) rank = 0;
    const StagingLayout cells = cells_of(rank);
    const std::size_t offset = round * cells.cell_bytes;
    last &= offset + cells.cell_bytes >= cells.segment_bytes;
    const Segment segment = route_.received_from(rank);
    const std::size_t bytes = part(segment.count * element_bytes_, offset, cells.cell_bytes);
    if (bytes == 0) continue;
    const std::byte* cell = cell_from(rank, cells, round);
    std::byte* const out = segment.data + offset;
    if (cell != out) collect_segment(out, cell, bytes, cells_.segment_bytes, /*is_own=*/i == 0);
  }
  return last;
}

}  // namespace stretto::detail
