#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "call/call.h"

namespace stretto::adapter {

// All-reduces a sparse COO tensor in place, by gathering every rank's entries and coalescing them.
// `global_ranks` are for messages. A timeout of zero means the group's.
std::unique_ptr<detail::CallSequence> sparse_all_reduce(const at::Tensor& tensor, ReduceOp op,
                                                        std::vector<int> global_ranks,
                                                        detail::Duration timeout);

}  // namespace stretto::adapter
