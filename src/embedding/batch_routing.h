#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "embedding/lookup_request.h"
#include "embedding/sharding_plan.h"

namespace stretto::detail::embedding {

// One feature of this rank's batch, in the caller's memory.
struct FeatureInput {
  std::span<const std::int64_t> ids;
  std::span<const std::int64_t> lengths;
  std::optional<std::span<const float>> weights = {};
  bool unpooled = false;  // Asks for a row for each id, whatever the table's pooling.
};

struct Batch {
  std::vector<FeatureInput> inputs;  // One input for each feature, or none at all.
  std::string error = {};            // What the caller has found wrong with the batch, if anything.
};

// The gradient of a feature's output. Null `data` stands for zeros.
struct Gradient {
  const float* data = nullptr;
  std::size_t row_stride = 0;
};

// The requester's side of a batch: which ids go to which shard, and how the shards' results add up
// to the outputs. Shards only compute sums, so an unpooled id travels as a bag of one, and a mean
// is a sum that is divided here.
class BatchRouting {
 public:
  // Copies the batch.
  BatchRouting(const ShardingPlan& plan, int rank, const Batch& batch);

  // Says what is wrong with the batch. It is empty if the batch is valid.
  const std::string& error() const { return error_; }
  bool matches(const Batch& batch) const;

  // Moves out the buffer of requests for each rank. Call it only once.
  std::vector<WordBuffer> take_requests() { return std::move(requests_); }
  // Builds each feature's output from the ranks' results. A result that is a whole output is not
  // copied.
  std::vector<WordBuffer> assemble(const std::vector<WordBuffer>& results, Heap& heap) const;
  // Builds the buffer of gradients for each rank. It is laid out like that rank's results, and
  // divided by the number of ranks.
  std::vector<WordBuffer> distribute(std::span<const Gradient> gradients, Heap& heap) const;

 private:
  // What the requester remembers of one LookupRequest.
  struct Part {
    const Shard* shard = nullptr;
    std::size_t first_word = 0;  // Where its rows start in the results from the shard's rank.
    std::size_t bags = 0;
    // Which of the feature's bags were requested. An empty list means all of them.
    std::vector<std::uint32_t> bag_indices = {};

    std::size_t bag_index(std::size_t bag) const {
      return bag_indices.empty() ? bag : bag_indices[bag];
    }
  };

  struct FeatureRouting {
    std::vector<std::int64_t> ids;
    std::vector<std::int64_t> lengths;
    std::vector<float> weights;
    bool unpooled = false;

    std::size_t dim = 0;
    std::size_t bags = 0;
    bool averaged = false;
    std::vector<Part> parts = {};

    float divisor(std::size_t bag) const {
      return averaged && lengths[bag] > 1 ? static_cast<float>(lengths[bag]) : 1;
    }
  };

  void route_feature(std::uint32_t feature, std::vector<WordWriter>& writers);
  void route_by_rows(const LookupRequest& whole, std::vector<WordWriter>& writers);
  Part& add_part(const Shard& shard, const LookupRequest& request,
                 std::vector<WordWriter>& writers);

  const ShardingPlan& plan_;
  int rank_;
  std::string error_;
  std::vector<FeatureRouting> features_;
  std::vector<WordBuffer> requests_;
  std::vector<std::size_t> result_words_;
};

}  // namespace stretto::detail::embedding
