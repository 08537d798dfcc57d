#include "kernels/bypass.h"

#include <algorithm>

#include "kernels/copy.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace stretto::detail {

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t at = 0;
#if defined(__x86_64__)
  constexpr std::size_t kAhead = 2 * kKiB;
  at = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kCacheLineBytes);
  copy_bytes(to, from, at);
  for (; at + kCacheLineBytes <= bytes; at += kCacheLineBytes) {
    __builtin_prefetch(from + std::min(at + kAhead, bytes));
    for (std::size_t i = at; i < at + kCacheLineBytes; i += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
  }
  _mm_sfence();
#endif
  copy_bytes(to + at, from + at, bytes - at);
}

}  // namespace stretto::detail
