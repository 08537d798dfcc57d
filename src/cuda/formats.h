#pragma once

// Conversions for the kernels, in plain integer code, so that a GPU and a CPU give the same bits.

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define STRETTO_KERNEL __device__ __forceinline__
#define STRETTO_UNROLL _Pragma("unroll")
#else
#define STRETTO_KERNEL inline
#define STRETTO_UNROLL
#endif

namespace stretto::detail::cuda {

template <class To, class From>
STRETTO_KERNEL To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Rounds to nearest even.
STRETTO_KERNEL std::uint32_t drop_bits(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

STRETTO_KERNEL bool is_nan(float value) {
  return (same_bits<std::uint32_t>(value) << 1) > 0xff000000;
}

// In each format, `narrow` turns every NaN into the same one.
struct Float32 {
  using Bits = std::uint32_t;
  static STRETTO_KERNEL float widen(std::uint32_t bits) { return same_bits<float>(bits); }
  static STRETTO_KERNEL std::uint32_t narrow(float value) {
    return is_nan(value) ? 0x7fc00000 : same_bits<std::uint32_t>(value);
  }
};

struct BFloat16 {
  using Bits = std::uint16_t;
  static STRETTO_KERNEL float widen(std::uint32_t bits) { return same_bits<float>(bits << 16); }
  static STRETTO_KERNEL std::uint32_t narrow(float value) {
    return drop_bits(Float32::narrow(value), 16);
  }
};

struct Float16 {
  using Bits = std::uint16_t;

  static STRETTO_KERNEL float widen(std::uint32_t bits) {
    const std::uint32_t size = bits & 0x7fff;
    const std::uint32_t wide = size < 0x400
                                   ? same_bits<std::uint32_t>(static_cast<float>(size) * 0x1p-24F)
                                   : (size << 13) + ((size < 0x7c00 ? 112U : 224U) << 23);
    return same_bits<float>(wide | (bits & 0x8000) << 16);
  }

  static STRETTO_KERNEL std::uint32_t narrow(float value) {
    const std::uint32_t bits = Float32::narrow(value);
    const std::uint32_t size = bits & 0x7fffffff;
    // Adding 0.5 rounds to a multiple of 2^-24, which is the spacing of the denormals.
    const std::uint32_t half =
        size < 113U << 23    ? same_bits<std::uint32_t>(same_bits<float>(size) + 0.5F) - 0x3f000000
        : size < 143U << 23  ? drop_bits(size - (112U << 23), 13)
        : size <= 255U << 23 ? 0x7c00
                             : 0x7e00;
    return half | (bits >> 16 & 0x8000);
  }
};

}  // namespace stretto::detail::cuda
