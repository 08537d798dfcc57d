#include "coll/shm/direct.h"

namespace stretto::detail {

void DirectAlgorithm::stage(std::size_t round) {
  if (round == 0) {
    zero_copy_ = !cells_.in_header &&
                 expose(cells_.segment_bytes, [&](int rank) { return route_.sent_to(rank); });
    if (zero_copy_) choices_ = Header::kZeroCopyInput;
    if (has_factor()) channel_.next_header().details.factor = call_.factor;
  }
  if (zero_copy_) return;
  // From its third round on, a one-way call overwrites cache lines that its receivers have just
  // read, so non-temporal stores may be faster.
  const bool refills = round >= 2 && has_root(call_.signature.op);
  const std::size_t offset = round * cells_.cell_bytes;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    if (rank == channel_.rank() || !route_.sends_to(rank)) continue;
    const Segment segment = call_.in.at(rank);
    if (const std::size_t bytes = part(segment.count * element_bytes_, offset, cells_.cell_bytes)) {
      std::byte* const cell = cells_.to(channel_, rank, bytes);
      if (refills) {
        copy(cell, segment.data + offset, bytes, channel_.staging);
      } else {
        copy(cell, segment.data + offset, bytes);
      }
    }
    if (!cells_.per_peer) break;
  }
}

void DirectAlgorithm::read_headers() {
  for (int rank = 0; rank < channel_.size(); ++rank) {
    Channel::Source& source = channel_.sources[rank];
    source = {.bytes = channel_.header(rank).count * element_bytes_};
    if (route_.received_from(rank).count == 0) continue;
    source.input = rank == channel_.rank() ? call_.in.at(rank).data : exposed_by(rank);
  }
}

}  // namespace stretto::detail
