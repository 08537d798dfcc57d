#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "watch/announcement.h"

namespace stretto::adapter {

// A call as PyTorch's hooks show it. They flatten its lists of tensors, give the tensor of an
// in-place call only as an input, and carry no reduction, tag or splits.
struct HookedCall {
  detail::Op op;
  const std::vector<at::Tensor>& inputs;
  const std::vector<at::Tensor>& outputs;
  int root = 0;
};

// Fills in the signature and the sizes, for this rank of a group of this size.
detail::watch::Announcement announcement_of(const HookedCall& call, int rank, int size);

// Adds the elements that an all-to-all sends to each rank, and expects from each, so that they are
// compared. It does nothing unless there are `size` of each.
void add_splits(detail::watch::Announcement& call, const std::vector<std::uint64_t>& in,
                const std::vector<std::uint64_t>& out, int size);

}  // namespace stretto::adapter
