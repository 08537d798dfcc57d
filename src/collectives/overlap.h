#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/call.h"

namespace stretto::detail {

// Whether writing the call's output could change input that is yet to be read. The usual in-place
// forms cannot: there, a rank's own piece is the same memory on both sides.
bool output_overlaps_input(const Call& call, int rank, int size);

// A call whose inputs are private copies.
class Snapshot {
 public:
  Snapshot(const Call& call, int size);

  const Call& call() const { return call_; }

 private:
  std::byte* copy(const std::byte* data, std::size_t count);

  Call call_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace stretto::detail
