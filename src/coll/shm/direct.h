#pragma once

#include <cstddef>

#include "coll/shm/algorithm.h"
#include "coll/shm/staging_layout.h"

namespace stretto::detail {

// The staging of algorithms in which data goes straight from its sender to its receivers. In each
// round a rank stages the next cell of each segment that it sends.
class DirectAlgorithm : public Algorithm {
 public:
  DirectAlgorithm(Channel& channel, const Call& call)
      : Algorithm(channel, call),
        cells_(channel, call.signature, longest_segment(call) * element_bytes_) {}

  void stage(std::size_t round) override;

 protected:
  // Notes which inputs are read zero-copy. It is called only in the first round.
  void read_headers();

  StagingLayout cells_of(int rank) const {
    const std::size_t bytes = channel_.sources[rank].bytes;
    return bytes == cells_.segment_bytes ? cells_ : StagingLayout(channel_, call_.signature, bytes);
  }

  // This round's part of what `rank` sends to this one.
  const std::byte* cell_from(int rank, const StagingLayout& cells, std::size_t round) const {
    const std::byte* input = channel_.sources[rank].input;
    return input != nullptr ? input + round * cells.cell_bytes : cells.from(channel_, rank);
  }

  const StagingLayout cells_;
  bool zero_copy_ = false;
};

// Broadcast, scatter, gather, all-gather, all-to-all and barrier.
class CopyCollective final : public DirectAlgorithm {
 public:
  using DirectAlgorithm::DirectAlgorithm;

  bool collect(std::size_t round) override;
};

// Reduce-scatter, and the all-reduce and reduce in which each receiver sums the whole message.
class OneShot final : public DirectAlgorithm {
 public:
  using DirectAlgorithm::DirectAlgorithm;

  void stage(std::size_t round) override;
  bool collect(std::size_t round) override;
};

}  // namespace stretto::detail
