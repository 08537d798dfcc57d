#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "embedding/lookup_request.h"
#include "embedding/sharding_plan.h"
#include "embedding/sparse_gradient.h"

namespace stretto::detail::embedding {

// This rank's shard of every table. It serves lookup requests, and applies gradients. Every list of
// buffers here has one for each rank.
class Shards {
 public:
  // The state of an update between `update` and `finish_update`. It points into the gradients'
  // buffers, which must outlive it.
  struct PendingUpdate {
    float learning_rate = 0;
    std::map<int, SparseGradient> by_table = {};
  };

  Shards(const ShardingPlan& plan, int rank, float epsilon);

  // These buffers are empty if this rank has no shard of the table.
  const WordBuffer& weights(int table) const { return weights_[table]; }
  const WordBuffer& state(int table) const { return states_[table]; }
  // Fills the shard with values that are uniform within 1 / sqrt(rows) of zero. Each value depends
  // only on the seed and on its row and column in the whole table.
  void randomise(int table, std::uint64_t seed);

  std::vector<WordBuffer> look_up(const std::vector<WordBuffer>& requests, Heap& heap) const;

  // Whether an update needs a second exchange, and then `finish_update`. In that exchange replicas
  // send their summed gradients, and column shards under row-wise Adagrad their sums of squares.
  bool needs_grad_sync() const;
  // Updates the tables that need no second exchange, and returns the buffers to send in that
  // exchange for the others. An empty buffer of gradients stands for zeros.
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
  // Returns the requests by table, and sets `words` to the size of each requester's results.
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
