#pragma once

#include <cstddef>

#include "coll/shm/algorithm.h"

namespace stretto::detail {

// All-reduce and reduce in which each rank sums one slice of the message and the receivers then
// gather the slices, so that a rank's work does not grow with the size of the group.
//
// A buffer has a cell for each rank. Round k carries step k of each peer's slice of the input in
// that peer's cell, and step k - 1 of the result in the rank's own cell. An input that is read
// zero-copy may also be the output: a rank writes a step of a peer's slice only after that peer has
// posted its sum, and nobody else reads a rank's own slice of the input. In a group of two, the
// next buffer is the one being read. So a rank takes the peer's result before it stages over that
// cell, and a sum may be written over its own operand.
class TwoShot final : public Algorithm {
 public:
  TwoShot(Channel& channel, const Call& call);

  void stage(std::size_t round) override;
  bool collect(std::size_t round) override;

 private:
  struct Window {
    std::size_t offset;  // From the start of the message.
    std::size_t bytes;
  };

  Window window(int rank, std::size_t step) const;
  void choose();
  void read_headers();
  void sum(std::size_t step);
  void deliver(Window window, const std::byte* result);

  const std::size_t bytes_;
  const std::size_t slice_bytes_;
  std::size_t cell_bytes_;
  const bool receives_;
};

}  // namespace stretto::detail
