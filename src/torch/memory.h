#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>

namespace stretto::adapter {

// Allocates memory that peers read zero-copy.
c10::Allocator& shared_allocator();

at::Tensor shared_empty(at::IntArrayRef shape, at::ScalarType type);

}  // namespace stretto::adapter
