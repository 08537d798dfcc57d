#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "embedding/lookup_request.h"
#include "embedding/sharding_plan.h"
#include "embedding/sparse_gradient.h"
#include "stretto/export.h"

namespace stretto::detail::embedding {

// The optimizer's settings for one table. A rule reads only those that it has.
struct UpdateSettings {
  double learning_rate = 0;
  double weight_decay = 0;
  double epsilon = 0;
  double beta1 = 0;
  double beta2 = 0;
};

// This rank's shard of every table. It serves lookup requests, and applies gradients. Every list of
// buffers here has one for each rank.
class STRETTO_API Shards {
 public:
  Shards(const ShardingPlan& plan, int rank);

  std::size_t size() const { return shards_.size(); }
  // The shard and its buffers are empty if this rank has no part of the table.
  const Shard& operator[](std::size_t table) const { return shards_[table]; }
  const WordBuffer& weights(int table) const { return weights_[table]; }
  // Adam has its means of the gradients first, and then those of the squares.
  const WordBuffer& state(int table) const { return states_[table]; }
  // One float, which counts the table's updates on every rank.
  WordBuffer update_count(int table) const { return update_counts_.slice(table, 1); }

  // Fills the shard with values that are uniform within 1 / sqrt(rows) of zero. Each value depends
  // only on the seed and on its row and column in the whole table.
  void randomise(int table, std::uint64_t seed);

  std::vector<WordBuffer> look_up(const std::vector<WordBuffer>& requests, Heap& heap,
                                  int threads) const;

  // Returns the sums of squares that the column shards of a table send to each other before an
  // update: see ShardingPlan::shares_squares.
  std::vector<WordBuffer> write_squares(const TableGradients& gradients,
                                        std::span<const UpdateSettings> settings,
                                        int threads) const;
  // `squares` is what the ranks have sent of `write_squares`, or empty if no table needs that.
  void update(const TableGradients& gradients, std::span<const UpdateSettings> settings,
              const std::vector<WordBuffer>& squares, int threads);

 private:
  RowUpdate update_of(int table, const UpdateSettings& settings) const;
  std::vector<float> read_mean_squares(int table, std::size_t rows,
                                       std::vector<WordReader>& readers) const;

  const ShardingPlan& plan_;
  const RowKernels& kernels_ = row_kernels()[0];
  std::vector<Shard> shards_;
  std::vector<WordBuffer> weights_;
  std::vector<WordBuffer> states_;
  WordBuffer update_counts_;
};

}  // namespace stretto::detail::embedding
