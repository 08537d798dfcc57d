#include "pipeline/simulate.h"

#include <algorithm>

#include "base/errors.h"

namespace stretto::detail::pipeline {
namespace {

double memory_change(Kind kind, double weight_memory) {
  if (kind == Kind::kForward) return 1;
  return (gives_input_gradient(kind) ? weight_memory - 1 : 0) -
         (gives_weight_gradient(kind) ? weight_memory : 0);
}

}  // namespace

double Costs::of(const Action& action) const {
  const StageCost& cost = of(action.stage);
  return (action.kind == Kind::kForward ? cost.forward : 0) +
         (gives_input_gradient(action.kind) ? cost.input : 0) +
         (gives_weight_gradient(action.kind) ? cost.weight : 0);
}

void Costs::check(int stage_count) const {
  constexpr double kHighest = 1e15;
  if (stages.size() != 1 && std::ssize(stages) != stage_count) {
    reject("there are costs for ", stages.size(), " stages, but the schedule has ", stage_count,
           "; give one set, or one for each stage");
  }
  for (const StageCost& cost : stages) {
    for (const double time : {cost.forward, cost.input, cost.weight, cost.transfer}) {
      if (!(time >= 0 && time <= kHighest)) {
        reject("a cost must be from 0 to ", kHighest, ", not ", time);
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
  const auto arrival = [&](Place place) {
    const Place giver = schedule.giver_of(schedule[place]);
    if (giver.rank < 0 || giver.rank == place.rank) return 0.0;
    const int last = giver.index + (schedule[giver].paired ? 1 : 0);
    return result.spans[giver.rank][last].end +
           costs.of(std::min(schedule[giver].stage, schedule[place].stage)).transfer;
  };
  for (const Place place : schedule.order()) {
    double start = std::max(clocks[place.rank], arrival(place));
    if (schedule[place].paired) start = std::max(start, arrival({place.rank, place.index + 1}));
    clocks[place.rank] = start + costs.of(schedule[place]);
    result.spans[place.rank][place.index] = {start, clocks[place.rank]};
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
    const auto first = std::ranges::find_if(row, computes, &Action::kind) - row.begin();
    const double span = clocks[rank] - result.spans[rank][first].start;
    result.makespan = std::max(result.makespan, clocks[rank]);
    result.longest_span = std::max(result.longest_span, span);
    result.work = std::max(result.work, work);
    result.peak_memory.push_back(peak);
  }
  if (result.longest_span > result.work) result.bubble_rate = 1 - result.work / result.longest_span;
  return result;
}

std::vector<Place> in_order_of_time(const Schedule& schedule) {
  const Simulation simulation = simulate(schedule, {});
  std::vector<Place> places = schedule.order();
  std::erase_if(places, [&](Place place) { return !computes(schedule[place].kind); });
  std::ranges::stable_sort(
      places, {}, [&](Place place) { return simulation.spans[place.rank][place.index].end; });
  return places;
}

}  // namespace stretto::detail::pipeline
