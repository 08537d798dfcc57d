#include "pipeline/simulate.h"

#include <algorithm>

#include "base/errors.h"

namespace stretto::detail::pipeline {
namespace {

// An F allocates one unit. Its I frees all but `weight_memory` of that, and its W frees the rest.
double memory_change(Kind kind, double weight_memory) {
  if (kind == Kind::kForward) return 1;
  return (computes_input_gradient(kind) ? weight_memory - 1 : 0) -
         (computes_weight_gradient(kind) ? weight_memory : 0);
}

}  // namespace

double Costs::of(const Action& action) const {
  const StageCost& cost = of(action.stage);
  return (action.kind == Kind::kForward ? cost.forward : 0) +
         (computes_input_gradient(action.kind) ? cost.input : 0) +
         (computes_weight_gradient(action.kind) ? cost.weight : 0);
}

void Costs::check(int stage_count) const {
  constexpr double kMaxCost = 1e15;
  if (stages.size() != 1 && std::ssize(stages) != stage_count) {
    reject("there are costs for ", stages.size(), " stages, but the schedule has ", stage_count,
           "; give one set, or one for each stage");
  }
  for (const StageCost& cost : stages) {
    for (const double time : {cost.forward, cost.input, cost.weight, cost.transfer}) {
      if (!(time >= 0 && time <= kMaxCost)) {
        reject("a cost must be from 0 to ", kMaxCost, ", not ", time);
      }
    }
  }
  if (!(weight_memory >= 0 && weight_memory <= 1)) {
    reject("the weight memory is a share from 0 to 1, not ", weight_memory);
  }
}

Simulation simulate(const Schedule& schedule, const Costs& costs) {
  costs.check(schedule.stages());
  Simulation result;
  for (const Row& row : schedule.rows()) result.spans.emplace_back(row.size());
  std::vector<double> clocks(schedule.ranks());
  const auto arrival = [&](Position position) {
    const Position sender = schedule.sender_of(schedule[position]);
    if (sender.rank < 0 || sender.rank == position.rank) return 0.0;
    const int last = sender.index + (schedule[sender].paired ? 1 : 0);
    return result.spans[sender.rank][last].end +
           costs.of(std::min(schedule[sender].stage, schedule[position].stage)).transfer;
  };
  for (const Position position : schedule.order()) {
    double start = std::max(clocks[position.rank], arrival(position));
    if (schedule[position].paired)
      start = std::max(start, arrival({position.rank, position.index + 1}));
    clocks[position.rank] = start + costs.of(schedule[position]);
    result.spans[position.rank][position.index] = {start, clocks[position.rank]};
  }

  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    const Row& row = schedule.rows()[rank];
    double work = 0;
    double memory = 0;
    double peak = 0;
    for (const Action& action : row) {
      work += costs.of(action);
      memory += memory_change(action.kind, costs.weight_memory);
      peak = std::max(peak, memory);
    }
    const auto first = std::ranges::find_if(row, is_compute, &Action::kind) - row.begin();
    const double span = clocks[rank] - result.spans[rank][first].start;
    result.makespan = std::max(result.makespan, clocks[rank]);
    result.longest_span = std::max(result.longest_span, span);
    result.work = std::max(result.work, work);
    result.peak_memory.push_back(peak);
  }
  if (result.longest_span > result.work) result.bubble_rate = 1 - result.work / result.longest_span;
  return result;
}

std::vector<Position> computations_by_end_time(const Schedule& schedule) {
  const Simulation simulation = simulate(schedule, {});
  std::vector<Position> positions = schedule.order();
  std::erase_if(positions, [&](Position position) { return !is_compute(schedule[position].kind); });
  std::ranges::stable_sort(positions, {}, [&](Position position) {
    return simulation.spans[position.rank][position.index].end;
  });
  return positions;
}

}  // namespace stretto::detail::pipeline
