#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

// Loops over rows of floats that lie anywhere in memory. All instruction sets give the same bits.
namespace stretto::detail {

// The floats in a cache line. It also fixes the order of additions in a sum of squares.
constexpr std::size_t kLineFloats = 16;
// A loop over rows prefetches the row that it will reach this many iterations later.
constexpr std::size_t kRowsAhead = 12;

// The rest of a row of more than 16 lines is left to the hardware's prefetcher. This must be
// inlined, because GCC drops a call to a function that only prefetches.
[[gnu::always_inline]] inline void prefetch_row(const float* row, std::size_t width) {
  for (std::size_t at = 0; at < std::min(width, 16 * kLineFloats); at += kLineFloats) {
    __builtin_prefetch(row + at);
  }
}

// Sum b is that of the next lengths[b] rows, in order, each times its weight.
struct RowSums {
  std::span<const std::uint32_t> lengths;
  std::span<const float* const> rows;
  const float* weights = nullptr;  // Null means that every weight is 1.
  std::size_t width = 0;
};

enum class Rule : std::uint8_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam };

// Sum b is the gradient of the table's row ids[b].
struct RowUpdate {
  Rule rule = Rule::kSgd;
  float learning_rate = 0;  // For Adam, it includes the correction of the bias.
  float epsilon = 0;
  float* table = nullptr;
  // Adagrad's sums, or Adam's means, of squares: one for each weight, or each row if row-wise.
  float* squares = nullptr;
  const std::uint32_t* ids = nullptr;
  // For row-wise Adagrad on a part of the columns: each whole gradient's mean square.
  const float* mean_squares = nullptr;
  float weight_decay = 0;  // This times the row is added to its gradient.
  // Adam's means of the gradients, and 1 - beta for those and for the squares.
  float* means = nullptr;
  float mean_rate = 0;
  float square_rate = 0;
};

struct RowKernels {
  void (*sum)(const RowSums& sums, float* out);
  // Copies one row times a factor, and returns whether all of its numbers were finite.
  bool (*scale)(const float* row, std::size_t width, float factor, float* out);
  // Writes the sum of the squares of each gradient, after the update's weight decay.
  void (*square)(const RowSums& gradients, const RowUpdate& update, float* out);
  void (*update)(const RowSums& gradients, const RowUpdate& update);
};

// The versions that this CPU can run, the best first.
std::span<const RowKernels> row_kernels();

}  // namespace stretto::detail
