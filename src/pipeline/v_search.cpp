// The search for a schedule with two stages on each rank. It tries a grid of building blocks, and
// then changes the best one at random, with a fixed seed.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include "base/errors.h"
#include "base/numbers.h"
#include "pipeline/search.h"
#include "pipeline/seeded_random.h"
#include "pipeline/v_scheduler.h"

namespace stretto::detail::pipeline {
namespace {

constexpr std::int64_t kMaxActionsScheduled = 20'000'000;
constexpr std::int64_t kMaxBlocks = 4000;

class VSearch {
 public:
  VSearch(ScheduleSize size, const Costs& costs, double memory, bool step_barrier)
      : size_(size),
        costs_(costs),
        memory_(memory),
        step_barrier_(step_barrier),
        scheduler_(size, costs, memory),
        blocks_left_(std::min(kMaxBlocks, kMaxActionsScheduled /
                                              (std::int64_t{6} * size.ranks * size.microbatches))) {
  }

  std::vector<Row> run() {
    // This block is shorter than the period, so it fits into the least memory.
    const double hop = 1.0 / size_.ranks;
    try_block({hop, hop, {hop, hop, hop}});
    try_block(v_min_block(size_.ranks));
    try_block(v_half_block(size_.ranks));
    // A block holds about (down + up) * ranks / 3 activations, which for ZB-V is 2 * ranks.
    const double fitting = std::min(3 * memory_ / size_.ranks, 9.0);
    for (const double length : {0.95, 0.85, 0.7, 0.5}) {
      for (const double share_down : {2.0 / 3, 0.5, 0.6}) {
        const double both = length * fitting;
        if (blocks_left_ > 0) try_block({both * share_down, both * (1 - share_down)});
      }
    }
    for (std::int64_t tries = 8 * blocks_left_; tries > 0 && blocks_left_ > 0; --tries) {
      try_block(mutated(best_block_));
    }
    try_rows(v_min(size_));
    try_rows(v_half(size_));
    try_rows(rows_of(zb_v, size_));
    return std::move(best_rows_);
  }

 private:
  double score(double longest_span, double makespan) const {
    return (step_barrier_ ? makespan : longest_span) + 1e-6 * makespan;
  }

  // An equally good block replaces the best, so that the search can move across a plateau.
  void try_block(const BuildingBlock& block) {
    auto result = scheduler_.run(block);
    if (!result) return;
    --blocks_left_;
    if (score(result->longest_span, result->makespan) > best_score_) return;
    best_score_ = score(result->longest_span, result->makespan);
    best_block_ = block;
    best_rows_ = std::move(result->rows);
  }

  void try_rows(std::vector<Row> rows) {
    const Simulation result = simulate(Schedule(rows), costs_);
    const bool fits = std::ranges::max(result.peak_memory) <= memory_ + kMemorySlack;
    if (!fits || score(result.longest_span, result.makespan) >= best_score_) return;
    best_score_ = score(result.longest_span, result.makespan);
    best_rows_ = std::move(rows);
  }

  BuildingBlock mutated(BuildingBlock block) {
    constexpr double kShortest = 1e-3;  // A pass must come after the one that it depends on.
    const auto change = [&](double& time, double range) {
      if (random_.fraction() < 0.6) return;
      time = std::max(time + range * (2 * random_.fraction() - 1) * random_.fraction(), kShortest);
    };
    change(block.down, block.down / 2);
    change(block.up, block.up / 2);
    for (double& turn : block.turns) change(turn, 4);
    change(block.least_gap, 1);
    return block;
  }

  ScheduleSize size_;
  const Costs& costs_;
  double memory_;
  bool step_barrier_;
  VScheduler scheduler_;
  std::int64_t blocks_left_;
  BuildingBlock best_block_;
  std::vector<Row> best_rows_;
  double best_score_ = std::numeric_limits<double>::infinity();
  SeededRandom random_;
};

}  // namespace

Schedule search_v(ScheduleSize size, const Costs& costs, double memory, bool step_barrier) {
  if (memory < 2) {
    reject("two stages on a rank need a memory of at least 2, for one microbatch, not ", memory);
  }
  return Schedule(VSearch(size, costs, memory, step_barrier).run());
}

}  // namespace stretto::detail::pipeline
