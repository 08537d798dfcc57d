#pragma once

#include <cstddef>

#include "collectives/algorithm.h"
#include "collectives/cells.h"

namespace stretto::detail {

// The staging of algorithms in which data goes straight from its giver to its takers. In each round
// a rank stages the next cell of each piece that it gives.
class OneHop : public Algorithm {
 public:
  OneHop(Channel& channel, const Call& call)
      : Algorithm(channel, call),
        cells_(channel, call.signature, longest_piece(call) * element_bytes_) {}

  void stage(std::size_t round) override;

 protected:
  // Notes which inputs are read in place. Only in the first round.
  void read_headers();

  Cells cells_of(int rank) const {
    const std::size_t bytes = channel_.sources[rank].bytes;
    return bytes == cells_.piece_bytes ? cells_ : Cells(channel_, call_.signature, bytes);
  }

  // This round's part of what `rank` gives to this one.
  const std::byte* cell_from(int rank, const Cells& cells, std::size_t round) const {
    const std::byte* input = channel_.sources[rank].input;
    return input != nullptr ? input + round * cells.cell_bytes : cells.from(channel_, rank);
  }

  const Cells cells_;
  bool in_place_ = false;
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
