#pragma once

#include <algorithm>
#include <cstddef>

#include "collectives/channel.h"
#include "runtime/call.h"

namespace stretto::detail {

// Where a rank stages what goes straight to its takers: one cell for all of them, or one for each
// peer. It follows from the rank's header alone, so its takers can work it out too.
struct Cells {
  Cells() = default;
  Cells(const Channel& channel, Signature signature, std::size_t longest_piece_bytes)
      : piece_bytes(longest_piece_bytes), dealt(deals(signature.op)) {
    // A factor takes the payload's place in the header.
    in_header = piece_bytes * (dealt ? channel.size() - 1 : 1) <= Header::kPayloadBytes &&
                signature.reduction != ReduceOp::kPremulSum;
    std::size_t limit = dealt ? channel.peer_cell : channel.whole_cell;
    if (has_root(signature.op)) {
      limit = channel.members().tuning().step(piece_bytes, limit);
    }
    cell_bytes = in_header ? piece_bytes : std::min(round_up(piece_bytes, kLineBytes), limit);
  }

  // In the next round, with room for `bytes`.
  std::byte* to(Channel& channel, int taker, std::size_t bytes) const {
    const std::size_t at = offset(channel.rank(), taker);
    return at +
           (in_header ? channel.next_header().payload.data() : channel.next_buffer(at + bytes));
  }

  // In the round that has arrived.
  const std::byte* from(const Channel& channel, int giver) const {
    return offset(giver, channel.rank()) +
           (in_header ? channel.header(giver).payload.data() : channel.buffer(giver));
  }

  std::size_t offset(int giver, int taker) const {
    return dealt ? (taker - (taker > giver ? 1 : 0)) * cell_bytes : 0;
  }

  std::size_t piece_bytes = 0;
  std::size_t cell_bytes = 0;
  bool dealt = false;
  bool in_header = false;
};

}  // namespace stretto::detail
