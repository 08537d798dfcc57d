#pragma once

#include <cstddef>
#include <cstring>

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

}  // namespace stretto::detail
