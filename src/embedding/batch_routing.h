#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "embedding/batch.h"
#include "embedding/lookup_request.h"
#include "embedding/sharding_plan.h"

namespace stretto::detail::embedding {

// The requester's side of a batch: which ids go to which shard, and how the shards' results add up
// to the outputs. Shards only compute sums, so an unpooled id travels as a bag of one, and a mean
// is a sum that is divided here.
class BatchRouting {
 public:
  // What the requester remembers of one LookupRequest.
  struct Part {
    const Shard* shard = nullptr;
    std::size_t request_word = 0;  // Where it starts in the requests to the shard's rank.
    std::size_t result_word = 0;   // Where its rows start in the results from that rank.
    std::size_t bags = 0;
    // Which of the output's bags were requested. An empty list means all of them.
    std::vector<std::uint32_t> bag_indices = {};

    std::size_t bag_index(std::size_t bag) const {
      return bag_indices.empty() ? bag : bag_indices[bag];
    }
  };

  // There is one for each input of the batch.
  struct Output {
    int table = 0;
    bool is_mean = false;
    std::vector<std::uint32_t> lengths = {};  // Of the bags, one for each row of the output.
    std::vector<Part> parts = {};

    float divisor(std::size_t bag) const {
      return is_mean && lengths[bag] > 1 ? static_cast<float>(lengths[bag]) : 1;
    }
  };

  // The batch's memory is not needed afterwards.
  BatchRouting(const ShardingPlan& plan, int rank, const Batch& batch);

  // Says what is wrong with the batch. It is empty if the batch is valid.
  const std::string& error() const { return error_; }
  const Output& output(std::size_t index) const { return outputs_.at(index); }
  // The buffer of requests for each rank.
  const std::vector<WordBuffer>& requests() const { return requests_; }
  LookupRequest request_of(const Part& part) const;

  // Builds each output from the ranks' results. A result that is a whole output is not copied.
  std::vector<WordBuffer> assemble(const std::vector<WordBuffer>& results, Heap& heap,
                                   int threads) const;

 private:
  void route(const FeatureInput& input, std::vector<WordWriter>& writers);
  void route_by_rows(const LookupRequest& whole, std::vector<WordWriter>& writers);
  Part& add_part(const Shard& shard, const LookupRequest& request,
                 std::vector<WordWriter>& writers);
  std::size_t dim_of(const Output& output) const { return plan_.tables()[output.table].dim; }

  const ShardingPlan& plan_;
  int rank_;
  std::string error_;
  std::vector<Output> outputs_;
  std::vector<WordBuffer> requests_;
  std::vector<std::size_t> result_words_;
};

}  // namespace stretto::detail::embedding
