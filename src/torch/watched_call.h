#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "watch/announcement.h"

namespace stretto::adapter {

// A call as PyTorch's hooks show it. They flatten its lists of tensors, give the tensor of an
// in-place call only as an input, and carry no reduction, tag or splits.
struct HookedCall {
  detail::Op op;
  const std::vector<at::Tensor>& inputs;
  const std::vector<at::Tensor>& outputs;
  int root;
};

// Fills in the signature and the sizes, for this rank of a group of this size.
detail::watch::Announcement announcement_of(const HookedCall& call, int rank, int size);

}  // namespace stretto::adapter
