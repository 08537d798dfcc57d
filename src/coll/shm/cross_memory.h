#pragma once

#include <cstddef>

#include "coll/shm/algorithm.h"

namespace stretto::detail {

// All-to-all and all-gather in which each rank copies from its peers' inputs with cross-memory
// attach (CMA), that is with process_vm_readv. The data is copied once, and not staged.
//
// Round 0 carries the inputs' addresses. After each round a rank reads one step from each peer, and
// says in the next round whether a read has failed. The closing round follows the last of those.
// A rank posts the closing round only after it has seen that all reads have ended, and only if it
// has not given up and still has its buffer. No rank finishes before all have posted it, so a call
// that succeeds has never read a buffer that the peer's program was using again. A rank also starts
// no read from a peer that has given up or died. Nobody ever writes to another process.
//
// All ranks must choose it in round 0. Otherwise, or after a failed read, they all start the call
// again with CopyCollective, which is safe because no input has been written to.
class CrossMemoryCopy final : public Algorithm {
 public:
  using Algorithm::Algorithm;

  // Whether this rank chooses it for the call. Its peers may choose otherwise.
  static bool suits(const Channel& channel, const Call& call);

  void stage(std::size_t round) override;
  bool collect(std::size_t round) override;

  // For the rounds after the first: whether a read of any rank has failed.
  bool any_read_has_failed() const;

 private:
  // What a rank reads from each peer in one round.
  std::size_t step_bytes() const {
    return std::max(channel_.tuning().long_step / channel_.size(), channel_.peer_cell);
  }
  void read_headers();
  void read_step_from(int rank, std::size_t offset);

  std::size_t longest_bytes_ = 0;  // Over all ranks.
  bool read_has_failed_ = false;
};

}  // namespace stretto::detail
