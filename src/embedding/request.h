#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "embedding/order.h"
#include "embedding/plan.h"

namespace stretto::detail::embedding {

// One feature of this rank's batch, in the caller's memory.
struct Input {
  std::span<const std::int64_t> ids;
  std::span<const std::int64_t> lengths;
  std::optional<std::span<const float>> weights = {};
  bool unpooled = false;  // A row for each id, whatever the table's pooling.
};

struct Batch {
  std::vector<Input> inputs;  // By feature, or none at all.
  std::string fault = {};     // What the caller has found wrong with it.
};

// The gradient of a feature's output. Null stands for zeros.
struct Gradient {
  const float* data = nullptr;
  std::size_t row_stride = 0;
};

// This rank's batch as the asker sees it: what goes to which shard, and how the answers add up.
// Unpooled ids are bags of one, and a mean is a sum that is divided here.
class Request {
 public:
  // Copies the batch.
  Request(const Plan& plan, int rank, const Batch& batch);

  // Empty if it is valid.
  const std::string& fault() const { return fault_; }
  bool is_of(const Batch& batch) const;

  // By rank; only once.
  std::vector<Block> take_orders() { return std::move(orders_); }
  // By feature. An answer that is a whole output is not copied.
  std::vector<Block> assemble(const std::vector<Block>& answers, Heap& heap) const;
  // By rank, laid out as the answers, and divided by the number of ranks.
  std::vector<Block> distribute(std::span<const Gradient> gradients, Heap& heap) const;

 private:
  // An order, as its asker remembers it.
  struct Part {
    const Shard* shard = nullptr;
    std::size_t first_word = 0;  // In that rank's answer.
    std::size_t bags = 0;
    std::vector<std::uint32_t> origins = {};  // Its bags among the feature's; empty means all.

    std::size_t origin(std::size_t bag) const { return origins.empty() ? bag : origins[bag]; }
  };

  struct Copy {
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

  void order_feature(std::uint32_t feature, std::vector<BlockWriter>& writers);
  void order_by_rows(const Order& whole, std::vector<BlockWriter>& writers);
  Part& add_part(const Shard& shard, const Order& order, std::vector<BlockWriter>& writers);

  const Plan& plan_;
  int rank_;
  std::string fault_;
  std::vector<Copy> features_;
  std::vector<Block> orders_;
  std::vector<std::size_t> answer_words_;
};

}  // namespace stretto::detail::embedding
