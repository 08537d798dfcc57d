#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace stretto::detail {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kCacheLineBytes = 64;
// Prefetchers fetch lines in pairs, so words with different writers stay this far apart.
inline constexpr std::size_t kFalseSharingBytes = 128;

constexpr std::size_t divide_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit;
}
constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return divide_up(value, unit) * unit;
}
constexpr std::size_t round_down(std::size_t value, std::size_t unit) {
  return value / unit * unit;
}

// 0, 1, ..., count - 1.
inline std::vector<int> iota(std::size_t count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// A bijection in which each input bit flips about half of the output bits.
constexpr std::uint64_t mix64(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace stretto::detail
