#pragma once

#include <algorithm>
#include <cstddef>

#include "call/call.h"
#include "transport/shm/channel.h"

namespace stretto::detail {

// Where a rank stages what goes straight to its receivers: one cell for all of them, or one for
// each peer. It follows from the rank's header alone, so its receivers can work it out too.
struct StagingLayout {
  StagingLayout() = default;
  StagingLayout(const Channel& channel, Signature signature, std::size_t longest_segment_bytes)
      : segment_bytes(longest_segment_bytes), per_peer(input_is_per_peer(signature.op)) {
    // A factor takes the payload's place in the header.
    in_header = segment_bytes * (per_peer ? channel.size() - 1 : 1) <= Header::kPayloadBytes &&
                signature.reduction != ReduceOp::kPremulSum;
    std::size_t limit = per_peer ? channel.peer_cell : channel.whole_cell;
    if (has_root(signature.op)) {
      limit = channel.tuning().step(segment_bytes, limit);
    }
    cell_bytes =
        in_header ? segment_bytes : std::min(round_up(segment_bytes, kCacheLineBytes), limit);
  }

  // Where this rank writes its cell for `receiver` in the next round, with room for `bytes`.
  std::byte* to(Channel& channel, int receiver, std::size_t bytes) const {
    const std::size_t at = offset(channel.rank(), receiver);
    return at +
           (in_header ? channel.next_header().payload.data() : channel.next_buffer(at + bytes));
  }

  // Where this rank reads its cell from `sender` in the round that has arrived.
  const std::byte* from(const Channel& channel, int sender) const {
    return offset(sender, channel.rank()) +
           (in_header ? channel.header(sender).payload.data() : channel.buffer(sender));
  }

  std::size_t offset(int sender, int receiver) const {
    return per_peer ? (receiver - (receiver > sender ? 1 : 0)) * cell_bytes : 0;
  }

  std::size_t segment_bytes = 0;
  std::size_t cell_bytes = 0;
  bool per_peer = false;
  bool in_header = false;
};

}  // namespace stretto::detail
