#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/rows.h"

namespace stretto::detail::embedding {

// Collects the terms of a shard's gradient, and groups them by row. The terms of one row keep their
// order, so every run gives the same bits.
class SparseGradient {
 public:
  SparseGradient(std::int64_t rows, std::size_t width) : row_count_(rows), width_(width) {}

  std::size_t width() const { return width_; }

  void reserve(std::size_t terms) { terms_.reserve(terms); }
  void add(std::uint32_t id, const float* gradient, float weight) {
    terms_.push_back({id, weight, gradient});
  }
  // Groups the terms. Call it once, after the last `add`.
  void group();

  // The rows that have a term, ascending, and their gradients.
  const std::vector<std::uint32_t>& ids() const { return ids_; }
  RowSums sums() const { return {lengths_, gradients_, weights_.data(), width_}; }

 private:
  struct Term {
    std::uint32_t id;
    float weight;
    const float* gradient;
  };

  std::int64_t row_count_;
  std::size_t width_;
  std::vector<Term> terms_;
  std::vector<std::uint32_t> ids_;
  std::vector<std::uint32_t> lengths_;
  std::vector<const float*> gradients_;
  std::vector<float> weights_;
};

// The gradients of this rank's shards, by table. A table that has a gradient on any rank has one
// here, which may have no rows.
using TableGradients = std::vector<std::optional<SparseGradient>>;

}  // namespace stretto::detail::embedding
