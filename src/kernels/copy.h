#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/numbers.h"
#include "kernels/reduce.h"

namespace stretto::detail {

// Copies whole cache lines, using the reduction kernel with one source. Returns the bytes copied.
inline std::size_t copy_lines(std::byte* to, const std::byte* from, std::size_t bytes) {
  const std::size_t looped = round_down(bytes, kCacheLineBytes);
  reduce_kernel(DType::kUInt8, ReduceOp::kBitOr)({.out = to, .sources = &from, .source_count = 1},
                                                 0, looped);
  return looped;
}

// From this size on, memcpy may use x86's string instruction, `rep movsb`.
constexpr std::size_t kStringBytes = 2 * kKiB;

// memcpy that accepts null with zero bytes, and copies up to 32 bytes inline.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  const auto both_ends = [&]<std::size_t kBytes>() {
    std::memcpy(to, from, kBytes);
    std::memcpy(to + bytes - kBytes, from + bytes - kBytes, kBytes);
  };
  if (bytes > 32) {
    // On Zen 3, `rep movsb` is 20 times slower when the target is a few bytes further into its page
    // than the source. That is so when a page-aligned buffer is copied to a large block from
    // malloc.
    const std::uintptr_t lead =
        (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % 4096;
    const bool crawls = bytes >= kStringBytes && lead > 0 && lead < 32;
    const std::size_t looped = crawls ? copy_lines(to, from, bytes) : 0;
    std::memcpy(to + looped, from + looped, bytes - looped);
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

// For a target that is likely to be in the cache. `rep movsb` gains by overwriting cache lines
// without reading them, but where they are cached already, the vector loop is faster.
inline void copy_into_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  const std::size_t looped = bytes < kStringBytes ? 0 : copy_lines(to, from, bytes);
  copy_bytes(to + looped, from + looped, bytes - looped);
}

// Starts taking these lines from other cores, so that a later write need not wait for them.
inline void prefetch_for_writing(const std::byte* data, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kCacheLineBytes) {
#if defined(__x86_64__)
    asm volatile("prefetchw %0" : : "m"(data[at]));  // The builtin needs a compiler flag for it.
#else
    __builtin_prefetch(data + at, 1);
#endif
  }
}

}  // namespace stretto::detail
