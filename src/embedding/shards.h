#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "embedding/by_row.h"
#include "embedding/order.h"
#include "embedding/plan.h"

namespace stretto::detail::embedding {

// This rank's part of every table: it answers orders, and applies gradients. Blocks are by rank.
class Shards {
 public:
  // An update between its two halves. It points into the gradients, which must outlive it.
  struct Unfinished {
    float learning_rate = 0;
    std::map<int, ByRow> by_table = {};
  };

  Shards(const Plan& plan, int rank, float epsilon);

  // Empty if this rank has no shard of that table.
  const Block& weights(int table) const { return weights_[table]; }
  const Block& state(int table) const { return states_[table]; }
  // Uniform within 1 / sqrt(rows), as a function of the seed and the place in the whole table.
  void randomise(int table, std::uint64_t seed);

  std::vector<Block> answer(const std::vector<Block>& requests, Heap& heap) const;

  // Whether an update has a second half. Replicas then exchange their summed gradients, and column
  // shards under row-wise Adagrad their sums of squares.
  bool consults() const;
  // An empty gradient stands for zeros. Returns what the other ranks need for the second half.
  std::vector<Block> update(const std::vector<Block>& requests, const std::vector<Block>& gradients,
                            Unfinished& rest);
  void finish_update(const Unfinished& rest, const std::vector<Block>& consulted);

 private:
  struct Placed {
    Order order;
    int asker;
    std::size_t first_word;
  };

  bool consults(int table) const;
  const Shard& own(int table) const { return *plan_.shard_on(table, rank_); }
  // By table. `words` gets the size of each asker's answer.
  std::vector<std::vector<Placed>> read(const std::vector<Block>& requests,
                                        std::vector<std::size_t>& words) const;
  void share(int table, const ByRow& gradient, std::vector<BlockWriter>& writers) const;
  void apply(int table, const ByRow& gradient, float learning_rate, const float* mean_squares);

  const Plan& plan_;
  int rank_;
  float epsilon_;
  const RowKernels& kernels_ = row_kernels()[0];
  std::vector<Block> weights_;
  std::vector<Block> states_;
  std::vector<float> zeros_;
};

}  // namespace stretto::detail::embedding
