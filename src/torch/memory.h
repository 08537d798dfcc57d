#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

namespace stretto::adapter {

// Memory that peers read in place.
c10::Allocator& shared_allocator();

at::Tensor shared_empty(at::IntArrayRef shape, at::ScalarType type);

}  // namespace stretto::adapter
