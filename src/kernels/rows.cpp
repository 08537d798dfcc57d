#include "kernels/rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/float_mode.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace stretto::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Wide = hn::ScalableTag<float>;
using Single = hn::CappedTag<float, 1>;

// The rows of a block in prefetch_ahead. Sizes from 64 to 256 are equally fast.
constexpr std::size_t kBlockRows = 128;

// Prefetches for a loop over `count` scattered rows, which has come to row `index`. Each iteration
// prefetches one whole row. But in a large table most rows miss the TLB, and the CPU overlaps the
// page walks only of prefetches that are issued close together. So the first iteration of a block
// also prefetches one cache line of every row of the next block.
template <class AddressOf>
HWY_INLINE void prefetch_ahead(std::size_t index, std::size_t count, std::size_t width,
                               AddressOf address_of) {
  if (index % kBlockRows == 0) {
    const std::size_t end = std::min(index + 2 * kBlockRows, count);
    for (std::size_t i = index + kBlockRows; i < end; ++i) __builtin_prefetch(address_of(i));
  }
  if (index + kRowsAhead < count) prefetch_row(address_of(index + kRowsAhead), width);
}

// The same for a loop over the rows `ids` of a matrix.
HWY_INLINE void prefetch_ahead(std::size_t index, std::span<const std::uint32_t> ids,
                               const float* matrix, std::size_t width) {
  prefetch_ahead(index, ids.size(), width, [&](std::size_t i) { return matrix + ids[i] * width; });
}

// Sums `kVectors` vectors of columns at a time while they fit, and returns where it stopped.
template <int kVectors, class D>
HWY_INLINE std::size_t sum_columns(D d, const RowSums& sums, std::size_t first, std::size_t last,
                                   std::size_t column, float* out) {
  const std::size_t lanes = hn::Lanes(d);
  for (; column + kVectors * lanes <= sums.width; column += kVectors * lanes) {
    hn::Vec<D> totals[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) totals[v] = hn::Zero(d);
    for (std::size_t i = first; i < last; ++i) {
      if (column == 0) {
        prefetch_ahead(i, sums.rows.size(), sums.width,
                       [&](std::size_t j) { return sums.rows[j]; });
      }
      const float* row = sums.rows[i] + column;
      const auto weight = hn::Set(d, sums.weights != nullptr ? sums.weights[i] : 1);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        totals[v] = hn::Add(totals[v], hn::Mul(weight, hn::LoadU(d, row + v * lanes)));
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) hn::StoreU(totals[v], d, out + column + v * lanes);
  }
  return column;
}

// Calls `then(b)` when sum b has been written to out + b * stride.
template <class Then>
HWY_INLINE void for_each_sum(const RowSums sums, float* out, std::size_t stride, Then then) {
  const StandardFloatMode mode;
  std::size_t first = 0;
  for (std::size_t b = 0; b < sums.lengths.size(); ++b, out += stride) {
    const std::size_t last = first + sums.lengths[b];
    std::size_t column = sum_columns<4>(Wide(), sums, first, last, 0, out);
    column = sum_columns<1>(Wide(), sums, first, last, column, out);
    sum_columns<1>(Single(), sums, first, last, column, out);
    first = last;
    then(b);
  }
}

// `row` is padded with zeros to whole lines. The order of additions is that of 16 lanes.
HWY_INLINE float sum_of_squares(const std::vector<float>& row) {
  const Wide d;
  std::array<float, kLineFloats> parts;
  for (std::size_t lane = 0; lane < kLineFloats; lane += hn::Lanes(d)) {
    auto total = hn::Zero(d);
    for (std::size_t at = lane; at < row.size(); at += kLineFloats) {
      const auto value = hn::LoadU(d, row.data() + at);
      total = hn::Add(total, hn::Mul(value, value));
    }
    hn::StoreU(total, d, parts.data() + lane);
  }
#pragma GCC unroll 4
  for (std::size_t half = kLineFloats / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return parts[0];
}

std::vector<float> padded_row(std::size_t width) {
  return std::vector<float>((width + kLineFloats - 1) / kLineFloats * kLineFloats);
}

// Calls `step(d, column)` for vectors that together make up a row.
template <class Step>
HWY_INLINE void for_each_vector(std::size_t width, Step step) {
  std::size_t at = 0;
  for (; at + hn::Lanes(Wide()) <= width; at += hn::Lanes(Wide())) step(Wide(), at);
  for (; at < width; ++at) step(Single(), at);
}

// row += factor * other
HWY_INLINE void add_scaled(float* row, float factor, const float* other, std::size_t width) {
  for_each_vector(width, [&](auto d, std::size_t at) HWY_ATTR {
    const auto change = hn::Mul(hn::Set(d, factor), hn::LoadU(d, other + at));
    hn::StoreU(hn::Add(hn::LoadU(d, row + at), change), d, row + at);
  });
}

// Moves a running mean towards `value`, and returns the new mean.
template <class D>
HWY_INLINE hn::Vec<D> move_mean(D d, float* mean, hn::Vec<D> value, float rate) {
  const auto old = hn::LoadU(d, mean);
  const auto moved = hn::Add(old, hn::Mul(hn::Sub(value, old), hn::Set(d, rate)));
  hn::StoreU(moved, d, mean);
  return moved;
}

// Turns the gradient of the row that starts at `first` into the direction of Adagrad or Adam.
HWY_INLINE void normalise(float* gradient, const RowUpdate& update, std::size_t first,
                          std::size_t width) {
  for_each_vector(width, [&](auto d, std::size_t at) HWY_ATTR {
    auto direction = hn::LoadU(d, gradient + at);
    auto squares = hn::Mul(direction, direction);
    if (update.rule == Rule::kAdam) {
      direction = move_mean(d, update.means + first + at, direction, update.mean_rate);
      squares = move_mean(d, update.squares + first + at, squares, update.square_rate);
    } else {
      squares = hn::Add(hn::LoadU(d, update.squares + first + at), squares);
      hn::StoreU(squares, d, update.squares + first + at);
    }
    const auto root = hn::Add(hn::Sqrt(squares), hn::Set(d, update.epsilon));
    hn::StoreU(hn::Div(direction, root), d, gradient + at);
  });
}

HWY_INLINE void add_weight_decay(float* gradient, const RowUpdate& update, std::size_t id,
                                 std::size_t width) {
  if (update.weight_decay == 0) return;
  add_scaled(gradient, update.weight_decay, update.table + id * width, width);
}

void sum_rows(const RowSums& sums, float* out) {
  for_each_sum(sums, out, sums.width, [](std::size_t) HWY_ATTR {});
}

bool scale_row(const float* row, std::size_t width, float factor, float* out) {
  bool is_finite = true;
  for_each_vector(width, [&](auto d, std::size_t at) HWY_ATTR {
    const auto values = hn::LoadU(d, row + at);
    is_finite &= hn::AllTrue(d, hn::Lt(hn::Abs(values), hn::Inf(d)));
    hn::StoreU(hn::Mul(values, hn::Set(d, factor)), d, out + at);
  });
  return is_finite;
}

void square_rows(const RowSums& gradients, const RowUpdate& update, float* out) {
  std::vector<float> gradient = padded_row(gradients.width);
  for_each_sum(gradients, gradient.data(), 0, [&](std::size_t b) HWY_ATTR {
    add_weight_decay(gradient.data(), update, update.ids[b], gradients.width);
    out[b] = sum_of_squares(gradient);
  });
}

void update_rows(const RowSums& gradients, const RowUpdate& given) {
  const RowUpdate update = given;  // No store to the table can change a copy.
  const std::size_t width = gradients.width;
  const bool by_element = update.rule == Rule::kAdagrad || update.rule == Rule::kAdam;
  const bool by_row = update.rule == Rule::kRowwiseAdagrad;
  const std::span ids(update.ids, gradients.lengths.size());
  std::vector<float> gradient = padded_row(width);
  for_each_sum(gradients, gradient.data(), 0, [&](std::size_t b) HWY_ATTR {
    prefetch_ahead(b, ids, update.table, width);
    if (by_row) prefetch_ahead(b, ids, update.squares, 1);
    if (by_element) prefetch_ahead(b, ids, update.squares, width);
    if (update.rule == Rule::kAdam) prefetch_ahead(b, ids, update.means, width);
    const std::size_t id = ids[b];
    add_weight_decay(gradient.data(), update, id, width);
    float rate = update.learning_rate;
    if (by_row) {
      update.squares[id] += update.mean_squares != nullptr
                                ? update.mean_squares[b]
                                : sum_of_squares(gradient) / static_cast<float>(width);
      rate /= std::sqrt(update.squares[id]) + update.epsilon;
    }
    if (by_element) normalise(gradient.data(), update, id * width, width);
    add_scaled(update.table + id * width, -rate, gradient.data(), width);
  });
}

[[maybe_unused]] constexpr RowKernels kRowKernels = {sum_rows, scale_row, square_rows, update_rows};

}  // namespace
}  // namespace stretto::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace stretto::detail {

std::span<const RowKernels> row_kernels() {
  static const auto* const all = [] {  // Threads may use it during exit.
    auto* found = new std::vector<RowKernels>;
    STRETTO_FOR_EACH_TARGET(kRowKernels,
                            [&](const char*, const RowKernels& ones) { found->push_back(ones); });
    return found;
  }();
  return *all;
}

}  // namespace stretto::detail

#endif
