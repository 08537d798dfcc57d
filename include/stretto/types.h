#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <type_traits>

namespace stretto {

/// The float8 and bits types can be moved but not reduced.
enum class DType : std::uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
  kBits8,
  kBits16,
  kBits32,
};

enum class ReduceOp : std::uint8_t {
  kSum,
  kAvg,
  kProduct,
  kMin,
  kMax,
  kBitAnd,
  kBitOr,
  kBitXor,
  kPremulSum,  ///< Sums each rank's values times that rank's own factor.
};

struct Reduction {
  Reduction(ReduceOp op = ReduceOp::kSum, double factor = 1) : op(op), factor(factor) {}

  ReduceOp op;
  double factor;
};

namespace detail {

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
    const DType narrowest = std::is_signed_v<T> ? DType::kInt8 : DType::kUInt8;
    return static_cast<DType>(static_cast<int>(narrowest) + __builtin_ctz(sizeof(T)));
  } else if constexpr (std::is_same_v<T, std::byte>) {
    return DType::kUInt8;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::kFloat32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::kFloat64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::kComplex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>, "pass {data, count, dtype} instead");
    return DType::kComplex128;
  }
}

template <class Void>
struct BasicBuffer {
  BasicBuffer() = default;
  BasicBuffer(Void* data, std::size_t count, DType dtype)
      : data(data), count(count), dtype(dtype) {}

  template <class T>
  BasicBuffer(T* data, std::size_t count)
      : BasicBuffer(data, count, dtype_of<std::remove_cv_t<T>>()) {}

  template <std::ranges::contiguous_range Range>
    requires std::ranges::borrowed_range<Range>
  BasicBuffer(Range&& range) : BasicBuffer(std::ranges::data(range), std::ranges::size(range)) {}

  template <class Other>
    requires std::is_convertible_v<Other*, Void*>
  BasicBuffer(const BasicBuffer<Other>& other)
      : BasicBuffer(other.data, other.count, other.dtype) {}

  Void* data = nullptr;
  std::size_t count = 0;  ///< In elements.
  DType dtype = DType::kUInt8;
};

}  // namespace detail

/// Contiguous memory that the caller owns. Made from a vector, array or span, from
/// {pointer, count}, or from {pointer, count, dtype}.
using Buffer = detail::BasicBuffer<void>;
using ConstBuffer = detail::BasicBuffer<const void>;

}  // namespace stretto
