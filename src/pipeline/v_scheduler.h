#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <optional>
#include <queue>
#include <utility>
#include <vector>

#include "pipeline/patterns.h"
#include "pipeline/simulate.h"

// V schedules from a building block, as in Qi et al., "Pipeline Parallelism with Controllable
// Memory" (arXiv 2405.15362). A microbatch travels in four legs: down the ranks and up again in its
// forward, and down and up again in its backward. In this file, a pass is one rank's F or I in one
// leg. The block says when one microbatch makes each pass, and the next microbatch follows 6 time
// units later. The longer a block is, the more microbatches are in flight.

namespace stretto::detail::pipeline {

struct BuildingBlock {
  double down = 1;  // The time from one rank's pass to the next one's, on the way down.
  double up = 1;
  // The time from the end of each of the first three legs to the start of the next.
  std::array<double, 3> turns = {1, 1, 1};
  // A rank fills a wait with another action only if the wait is at least this share of that action.
  double least_gap = 0;
};

// Turns a block into rows. The block gives each rank an order of its F's and I's. Where a rank
// would wait for the next of those, it runs a later one that is ready, or else a W. It also runs a
// W when an F needs the memory. An F may run early only if all the F's that it overtakes still fit
// into memory. So the ranks can always go on in the block's order, which has no deadlock.
class VScheduler {
 public:
  struct Result {
    std::vector<Row> rows;
    double longest_span = 0;
    double makespan = 0;
  };

  VScheduler(ScheduleSize size, const Costs& costs, double memory);

  // There is no result if the block needs more memory.
  std::optional<Result> run(const BuildingBlock& block);

 private:
  // On each rank, the legs are the F of its first stage, the F of its second stage, the I of its
  // second stage, and the I of its first.
  static constexpr int kLegs = 4;

  struct Pass {
    int leg;
    int microbatch;
  };
  struct Rank {
    // The number of F's whose I has not run.
    int held() const { return done[0] + done[1] - done[2] - done[3]; }

    std::vector<Pass> order;
    std::size_t next = 0;  // The first in `order` that has not run.
    std::array<int, kLegs> done{};
    std::queue<Action> weights;  // The W's whose I has run.
    double start = 0;
    double clock = 0;
  };

  bool make_orders(const BuildingBlock& block);
  int stage_of(int rank, int leg) const;
  double& end_of(int rank, int leg, int microbatch);
  double arrival(int rank, Pass pass);
  bool fits_forward(const Rank& state) const;
  std::optional<Pass> later_pass(int rank, double now);
  void choose(int rank, double now, double least_gap);
  void execute(int rank, const Action& action, double now);
  void execute_pass(int rank, Pass pass, double now);

  ScheduleSize size_;
  const Costs& costs_;
  double memory_;
  std::vector<Rank> ranks_;
  std::vector<Row> rows_;
  std::vector<double> ends_;
  // The times at which a rank may have something new to run, the earliest first.
  using Event = std::pair<double, int>;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
};

BuildingBlock v_half_block(int ranks);
BuildingBlock v_min_block(int ranks);

// V-Half holds at most 2 * ceil((ranks + 1) / 2) activations on a rank.
// V-Min holds at most 2 * ceil((ranks + 2) / 3).
std::vector<Row> v_half(ScheduleSize size);
std::vector<Row> v_min(ScheduleSize size);

}  // namespace stretto::detail::pipeline
