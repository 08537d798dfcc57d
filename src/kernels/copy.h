#pragma once

#include <cstddef>
#include <cstring>

#include "base/numbers.h"
#include "kernels/reduce.h"

namespace stretto::detail {

// memcpy that accepts null with zero bytes, and spares tiny copies the call.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  const auto both_ends = [&]<std::size_t kBytes>() {
    std::memcpy(to, from, kBytes);
    std::memcpy(to + bytes - kBytes, from + bytes - kBytes, kBytes);
  };
  if (bytes > 32) {
    std::memcpy(to, from, bytes);
  } else if (bytes >= 16) {
    both_ends.operator()<16>();
  } else if (bytes >= 8) {
    both_ends.operator()<8>();
  } else if (bytes >= 4) {
    both_ends.operator()<4>();
  } else if (bytes >= 2) {
    both_ends.operator()<2>();
  } else if (bytes == 1) {
    *to = *from;
  }
}

// For more than a few lines, memcpy uses a string instruction that overwrites lines without reading
// them. Where they are cached already, a loop of vectors (a reduction of one source) is faster.
inline void copy_into_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  const std::size_t looped = bytes < 2 * kKiB ? 0 : round_down(bytes, kLineBytes);
  if (looped > 0) {
    reduce_kernel(DType::kUInt8, ReduceOp::kBitOr)({.out = to, .sources = &from, .source_count = 1},
                                                   0, looped);
  }
  copy_bytes(to + looped, from + looped, bytes - looped);
}

// Starts taking these lines from other cores, so that a later write need not wait for them.
inline void prefetch_for_writing(const std::byte* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kLineBytes) {
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(data[at]));  // The builtin needs a compiler flag for it.
#else
    __builtin_prefetch(data + at, 1);
#endif
  }
}

}  // namespace stretto::detail
