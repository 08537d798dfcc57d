#include "coll/shm/direct.h"

namespace stretto::detail {

void OneShot::stage(std::size_t round) {
  DirectAlgorithm::stage(round);
  // Peers read all of this input, so the result cannot be written over it. With two-shot it can be.
  if (round == 0 && zero_copy_ && !cells_.per_peer && call_.in.data == call_.out.data) {
    choices_ |= Header::kWantsTwoShot;
  }
}

bool OneShot::collect(std::size_t round) {
  if (round == 0) {
    read_headers();
    read_factors();
  }
  const std::size_t offset = round * cells_.cell_bytes;
  const Segment out = route_.received_from(channel_.rank());
  if (const std::size_t bytes = part(out.count * element_bytes_, offset, cells_.cell_bytes)) {
    for (int rank = 0; rank < channel_.size(); ++rank) {
      channel_.operands[rank] = cell_from(rank, cells_, round);
    }
    const std::byte* residual = call_.residual != nullptr ? call_.residual + offset : nullptr;
    // If the message is too large for the caches, the output's next cell is prefetched. In place,
    // that is also the next input to be staged.
    const std::size_t total = out.count * element_bytes_;
    const bool cold = total * channel_.size() >= channel_.tuning().uncached;
    const std::size_t ahead = cold ? part(total, offset + bytes, bytes) : 0;
    reduce_operands(out.data + offset, residual, bytes, ahead);
  }
  return offset + cells_.cell_bytes >= cells_.segment_bytes;
}

}  // namespace stretto::detail
