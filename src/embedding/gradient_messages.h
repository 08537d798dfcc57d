#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "embedding/batch_routing.h"
#include "embedding/shards.h"
#include "embedding/sparse_gradient.h"

// How the gradients of outputs become the gradients of shards.
//
// A message holds the optimizer's settings, the tables for which its sender has any gradient, the
// requests that those gradients belong to, and then a row of gradients for each bag of each
// request. It describes itself, so a shard remembers nothing of a lookup, and each rank may send
// the gradients of any of its lookups. Every list of buffers here has one for each rank.
namespace stretto::detail::embedding {

struct OutputGradient {
  std::shared_ptr<const BatchRouting> routing;
  std::size_t output = 0;
  const float* data = nullptr;
  std::size_t row_stride = 0;
};

struct GradientMessages {
  std::vector<WordBuffer> buffers;
  bool are_finite = true;
};

// The gradients are divided by the number of ranks. `settings` has one entry for each table, or
// none.
GradientMessages write_gradient_messages(const ShardingPlan& plan,
                                         std::span<const OutputGradient> gradients,
                                         std::span<const UpdateSettings> settings, Heap& heap,
                                         int threads);

// The result points into the messages. An empty message holds no gradients.
TableGradients read_gradient_messages(const Shards& shards, const std::vector<WordBuffer>& messages,
                                      int threads);

// Returns the settings of the first rank that has sent any. A rank that sends an empty message may
// have moved on to another learning rate by then.
std::span<const UpdateSettings> settings_in(const std::vector<WordBuffer>& messages);

// A replica has the gradient of its own rank's lookups only. Each rank sends the sums of its rows
// to all, and then replaces that gradient by the total, which points into the `sums` it received.
std::vector<WordBuffer> write_replica_sums(const ShardingPlan& plan,
                                           const TableGradients& gradients);
void add_up_replica_sums(const ShardingPlan& plan, const std::vector<WordBuffer>& sums,
                         TableGradients& gradients);

}  // namespace stretto::detail::embedding
