#pragma once

#include <vector>

#include "pipeline/schedule.h"
#include "stretto/export.h"

namespace stretto::detail::pipeline {

// The times that one stage takes for one microbatch, all in the same unit.
struct StageCost {
  double forward = 1;
  double input = 1;
  double weight = 1;
  // The time of a transfer to or from the next stage, if that stage is on another rank. Both ranks
  // can compute meanwhile.
  double transfer = 0;
};

// Memory is counted in one stage's activations for one microbatch.
struct STRETTO_API Costs {
  std::vector<StageCost> stages = {{}};  // One entry for each stage, or one for all stages.
  double weight_memory = 0.5;  // The share of the activations that is kept from I until W.

  const StageCost& of(int stage) const { return stages[stages.size() == 1 ? 0 : stage]; }
  double of(const Action& action) const;
  // Throws kInvalidArgument unless the costs make sense for this many stages.
  void check(int stage_count) const;
};

struct Span {
  double start = 0;
  double end = 0;
};

struct Simulation {
  std::vector<std::vector<Span>> spans;  // Indexed like the schedule's rows.
  double makespan = 0;
  // The longest time that a rank takes from its own first action to its own last.
  double longest_span = 0;
  double work = 0;                  // The time for which the busiest rank computes.
  double bubble_rate = 0;           // 1 - work / longest_span.
  std::vector<double> peak_memory;  // By rank.
};

// Every action starts as soon as its rank is free and its input has arrived.
STRETTO_API Simulation simulate(const Schedule& schedule, const Costs& costs);

// The computations, sorted by the time at which they end under unit costs.
std::vector<Position> computations_by_end_time(const Schedule& schedule);

}  // namespace stretto::detail::pipeline
