#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "embedding/lookup_request.h"
#include "embedding/sharding_plan.h"

namespace stretto::detail::embedding {

// One feature of this rank's batch, in the caller's memory.
struct FeatureInput {
  std::span<const std::int64_t> ids;
  std::span<const std::int64_t> lengths;
  std::optional<std::span<const float>> weights = {};
  bool unpooled = false;  // A row for each id, whatever the table's pooling.
};

struct Batch {
  std::vector<FeatureInput> inputs;  // By feature, or none at all.
  std::string error = {};            // What the caller has found wrong with it.
};

// The gradient of a feature's output. Null stands for zeros.
struct Gradient {
  const float* data = nullptr;
  std::size_t row_stride = 0;
};

// This rank's batch as the asker sees it: what goes to which shard, and how the answers add up.
// Unpooled ids are bags of one, and a mean is a sum that is divided here.
class BatchRouting {
 public:
  // Copies the batch.
  BatchRouting(const ShardingPlan& plan, int rank, const Batch& batch);

  // Empty if it is valid.
  const std::string& error() const { return error_; }
  bool matches(const Batch& batch) const;

  // By rank; only once.
  std::vector<WordBuffer> take_requests() { return std::move(requests_); }
  // By feature. An answer that is a whole output is not copied.
  std::vector<WordBuffer> assemble(const std::vector<WordBuffer>& results, Heap& heap) const;
  // By rank, laid out as the answers, and divided by the number of ranks.
  std::vector<WordBuffer> distribute(std::span<const Gradient> gradients, Heap& heap) const;

 private:
  // An order, as its asker remembers it.
  struct Part {
    const Shard* shard = nullptr;
    std::size_t first_word = 0;  // In that rank's answer.
    std::size_t bags = 0;
    std::vector<std::uint32_t> bag_indices = {};  // Its bags among the feature's; empty means all.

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
