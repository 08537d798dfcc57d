#pragma once

#include <vector>

#include "pipeline/schedule.h"

namespace stretto::detail::pipeline {

// Of one stage and one microbatch, in any one unit of time.
struct StageCost {
  double forward = 1;
  double input = 1;
  double weight = 1;
  // To or from the next stage, if that is on another rank. It occupies neither.
  double transfer = 0;
};

// Memory is counted in one stage's activations for one microbatch.
struct STRETTO_API Costs {
  std::vector<StageCost> stages = {{}};  // One for each, or one for all.
  double weight_memory = 0.5;            // The share that is kept from I until W.

  const StageCost& of(int stage) const { return stages[stages.size() == 1 ? 0 : stage]; }
  double of(const Action& action) const;
  // Throws kInvalidArgument unless they make sense for this many stages.
  void check(int stage_count) const;
};

struct Span {
  double start = 0;
  double end = 0;
};

struct Simulation {
  std::vector<std::vector<Span>> spans;  // As the schedule's rows.
  double makespan = 0;
  double longest_span = 0;          // Of a rank, from its own first action to its own last.
  double work = 0;                  // Of the busiest rank.
  double bubble_rate = 0;           // The share of the longest span that exceeds that work.
  std::vector<double> peak_memory;  // By rank.
};

// Every action starts as soon as its rank is free and its input has arrived.
STRETTO_API Simulation simulate(const Schedule& schedule, const Costs& costs);

// The computations in the order in which they end when all take equally long.
std::vector<Position> computations_by_end_time(const Schedule& schedule);

}  // namespace stretto::detail::pipeline
