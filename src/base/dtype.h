#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "stretto/types.h"

namespace stretto::detail {

enum class Category : std::uint8_t { kBool, kInteger, kFloat, kComplex, kOpaque };

struct DTypeInfo {
  std::string_view name;
  std::uint8_t bytes;
  Category category;
};

// In the order of DType.
inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1, Category::kBool},
    {"int8", 1, Category::kInteger},
    {"int16", 2, Category::kInteger},
    {"int32", 4, Category::kInteger},
    {"int64", 8, Category::kInteger},
    {"uint8", 1, Category::kInteger},
    {"uint16", 2, Category::kInteger},
    {"uint32", 4, Category::kInteger},
    {"uint64", 8, Category::kInteger},
    {"float16", 2, Category::kFloat},
    {"bfloat16", 2, Category::kFloat},
    {"float32", 4, Category::kFloat},
    {"float64", 8, Category::kFloat},
    {"complex32", 4, Category::kComplex},
    {"complex64", 8, Category::kComplex},
    {"complex128", 16, Category::kComplex},
    {"float8_e4m3fn", 1, Category::kOpaque},
    {"float8_e4m3fnuz", 1, Category::kOpaque},
    {"float8_e5m2", 1, Category::kOpaque},
    {"float8_e5m2fnuz", 1, Category::kOpaque},
    {"float8_e8m0fnu", 1, Category::kOpaque},
    {"bits8", 1, Category::kOpaque},
    {"bits16", 2, Category::kOpaque},
    {"bits32", 4, Category::kOpaque},
});

// In the order of ReduceOp.
inline constexpr auto kReduceOps = std::to_array<std::string_view>(
    {"sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum"});

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }
constexpr std::size_t size_of(DType dtype) { return info(dtype).bytes; }
constexpr std::string_view name_of(DType dtype) { return info(dtype).name; }
constexpr std::string_view name_of(ReduceOp op) { return kReduceOps[static_cast<std::size_t>(op)]; }

constexpr bool can_reduce(DType dtype, ReduceOp op) {
  if (op > ReduceOp::kPremulSum) return false;
  const bool bitwise = op == ReduceOp::kBitAnd || op == ReduceOp::kBitOr || op == ReduceOp::kBitXor;
  switch (info(dtype).category) {
    case Category::kBool:
      return op != ReduceOp::kAvg && op != ReduceOp::kPremulSum;
    case Category::kInteger:
      return op != ReduceOp::kPremulSum;
    case Category::kFloat:
      return !bitwise;
    case Category::kComplex:
      return !bitwise && op != ReduceOp::kMin && op != ReduceOp::kMax;
    default:
      return false;
  }
}

}  // namespace stretto::detail
