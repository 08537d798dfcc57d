#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "embedding/lookup_request.h"
#include "embedding/sharding_plan.h"
#include "embedding/sparse_gradient.h"

namespace stretto::detail::embedding {

// This rank's part of every table: it answers orders, and applies gradients. Blocks are by rank.
class Shards {
 public:
  // An update between its two halves. It points into the gradients, which must outlive it.
  struct PendingUpdate {
    float learning_rate = 0;
    std::map<int, SparseGradient> by_table = {};
  };

  Shards(const ShardingPlan& plan, int rank, float epsilon);

  // Empty if this rank has no shard of that table.
  const WordBuffer& weights(int table) const { return weights_[table]; }
  const WordBuffer& state(int table) const { return states_[table]; }
  // Uniform within 1 / sqrt(rows), as a function of the seed and the place in the whole table.
  void randomise(int table, std::uint64_t seed);

  std::vector<WordBuffer> look_up(const std::vector<WordBuffer>& requests, Heap& heap) const;

  // Whether an update has a second half. Replicas then exchange their summed gradients, and column
  // shards under row-wise Adagrad their sums of squares.
  bool needs_grad_sync() const;
  // An empty gradient stands for zeros. Returns what the other ranks need for the second half.
  std::vector<WordBuffer> update(const std::vector<WordBuffer>& requests,
                                 const std::vector<WordBuffer>& gradients, PendingUpdate& pending);
  void finish_update(const PendingUpdate& pending, const std::vector<WordBuffer>& sync_data);

 private:
  struct ReceivedRequest {
    LookupRequest request;
    int requester;
    std::size_t first_word;
  };

  bool needs_grad_sync(int table) const;
  const Shard& own_shard(int table) const { return *plan_.shard_on(table, rank_); }
  // By table. `words` gets the size of each asker's answer.
  std::vector<std::vector<ReceivedRequest>> parse_requests(const std::vector<WordBuffer>& requests,
                                                           std::vector<std::size_t>& words) const;
  void write_sync_data(int table, const SparseGradient& gradient,
                       std::vector<WordWriter>& writers) const;
  void apply(int table, const SparseGradient& gradient, float learning_rate,
             const float* mean_squares);

  const ShardingPlan& plan_;
  int rank_;
  float epsilon_;
  const RowKernels& kernels_ = row_kernels()[0];
  std::vector<WordBuffer> weights_;
  std::vector<WordBuffer> states_;
  std::vector<float> zeros_;
};

}  // namespace stretto::detail::embedding
