#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "embedding/fork_join.h"
#include "embedding/sharding_plan.h"
#include "embedding/sparse_gradient.h"

namespace stretto::detail::embedding {

// A shard's gradient between backward and the optimizer's step, like a parameter's coalesced sparse
// `grad`. It has one row of numbers for each row that has been touched since it was cleared.
class AccumulatedGradient {
 public:
  explicit AccumulatedGradient(const Shard& shard) : rows_(shard.rows), width_(shard.columns) {}

  // The numbers are added by `jobs`, until which `gradient` must live.
  void add(const SparseGradient& gradient, ForkJoin& jobs);
  // It points into this object. There is none if `grad` would be None.
  std::optional<SparseGradient> terms() const;
  std::span<float> values() { return values_; }

  // As PyTorch's `zero_grad`. A gradient that is not set to none still counts as an update of
  // Adam's.
  void clear(bool set_to_none);

  // Returns the sum of |value| ^ order, or for an infinite order the largest |value|. A NaN among
  // the values gives NaN.
  double sum_of_powers(double order) const;

 private:
  struct Entry {
    std::uint32_t id;
    std::uint32_t slot;  // Which row of `values_` is this id's.
  };

  std::int64_t rows_;
  std::size_t width_;
  bool exists_ = false;
  std::vector<Entry> entries_;  // Sorted by id.
  std::vector<float> values_;
};

// Combines the results of `sum_of_powers` for the shards of a table.
double norm_from(std::span<const double> sums_of_powers, double order);

}  // namespace stretto::detail::embedding
