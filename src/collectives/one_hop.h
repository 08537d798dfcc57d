#pragma once

#include <cstddef>

#include "collectives/algorithm.h"

namespace stretto::detail {

// The staging of algorithms in which data goes straight from its giver to its takers. In each round
// a rank stages the next cell of each piece that it gives: one cell for all, or one for each peer.
// The size of a rank's cells follows from the count in its header.
class OneHop : public Algorithm {
 public:
  OneHop(Channel& channel, const Call& call)
      : Algorithm(channel, call),
        deals_(deals(call.signature.op)),
        cells_(deals_ ? channel.size() - 1 : 1),
        bytes_(longest_piece(call) * element_bytes_),
        cell_bytes_(cell_for(bytes_)) {}

  void stage(std::size_t round) override;

 protected:
  // Notes how each rank's data comes. Only in the first round.
  void read_headers();
  // This round's cell of what `rank` gives to this one.
  const std::byte* cell_from(int rank, std::size_t round) const {
    const Channel::Source& source = channel_.sources[rank];
    if (rank == channel_.rank()) return call_.in.at(rank).data + round * source.cell_bytes;
    if (source.input != nullptr) return source.input + round * source.cell_bytes;
    const std::byte* cells =
        fits_header(source.bytes) ? channel_.header(rank).payload.data() : channel_.buffer(rank);
    return cells + cell_index(rank, channel_.rank()) * source.cell_bytes;
  }

  const bool deals_;
  const std::size_t cells_;
  const std::size_t bytes_;
  const std::size_t cell_bytes_;
  bool in_place_ = false;

 private:
  bool fits_header(std::size_t bytes) const {
    return bytes * cells_ <= Header::kPayloadBytes && !has_factor();
  }
  std::size_t cell_index(int giver, int taker) const {
    return deals_ ? taker - (taker > giver ? 1 : 0) : 0;
  }
  std::size_t cell_for(std::size_t bytes) const {
    if (fits_header(bytes)) return bytes;
    std::size_t limit = deals_ ? channel_.peer_cell : channel_.whole_cell;
    if (from_root(call_.signature.op) || to_root(call_.signature.op)) {
      limit = channel_.members().tuning().step(bytes, limit);
    }
    return std::min(round_up(bytes, kLineBytes), limit);
  }
};

// Broadcast, scatter, gather, all-gather, all-to-all and barrier.
class Move final : public OneHop {
 public:
  using OneHop::OneHop;

  bool collect(std::size_t round) override;
};

// Reduce-scatter, and the all-reduce and reduce in which each taker sums the whole message.
class OneShot final : public OneHop {
 public:
  using OneHop::OneHop;

  void stage(std::size_t round) override;
  bool collect(std::size_t round) override;
};

}  // namespace stretto::detail
