#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Loops over rows of floats that lie anywhere in memory. All instruction sets give the same bits.
namespace stretto::detail {

// Sum b is that of the next lengths[b] rows, in order, each times its weight.
struct RowSums {
  std::span<const std::uint32_t> lengths;
  std::span<const float* const> rows;
  const float* weights = nullptr;  // Null means that every weight is 1.
  std::size_t width = 0;
};

enum class Rule : std::uint8_t { kSgd, kAdagrad, kRowwiseAdagrad };

// Sum b is the gradient of the table's row ids[b].
struct RowUpdate {
  Rule rule = Rule::kSgd;
  float learning_rate = 0;
  float epsilon = 0;
  float* table = nullptr;
  float* state = nullptr;  // Adagrad's sums: one for each weight, or each row if row-wise.
  const std::uint32_t* ids = nullptr;
  // For row-wise Adagrad on a part of the columns: each whole gradient's mean square.
  const float* mean_squares = nullptr;
};

struct RowKernels {
  void (*sum)(const RowSums& sums, float* out);
  // For each sum, writes the sum of the squares of its elements.
  void (*square)(const RowSums& sums, float* out);
  void (*update)(const RowSums& gradients, const RowUpdate& update);
};

// The versions that this CPU can run, the best first.
std::span<const RowKernels> row_kernels();

}  // namespace stretto::detail
