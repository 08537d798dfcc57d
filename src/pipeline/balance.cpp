#include "pipeline/balance.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "base/errors.h"

namespace stretto::detail::pipeline {

std::vector<int> balance_stages(const std::vector<double>& costs, const Schedule& schedule) {
  const int layers = static_cast<int>(costs.size());
  const int stages = schedule.stages();
  if (layers < stages) reject(layers, " layers are too few for ", stages, " stages");
  std::vector<double> before(layers + 1);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);

  // The sum of squares breaks ties, towards even stages.
  const auto score = [&](const std::vector<int>& bounds) {
    std::vector<double> of_ranks(schedule.ranks());
    double slowest = 0;
    double squares = 0;
    for (int stage = 0; stage < stages; ++stage) {
      const double cost = before[bounds[stage + 1]] - before[bounds[stage]];
      of_ranks[schedule.rank_of(stage)] += cost;
      slowest = std::max(slowest, cost);
      squares += cost * cost;
    }
    return std::pair(std::ranges::max(of_ranks) + slowest, squares);
  };

  std::vector<int> best(stages + 1, layers);
  best[0] = 0;
  for (int stage = 1; stage < stages; ++stage) {
    const auto share = std::ranges::lower_bound(before, before.back() * stage / stages);
    best[stage] = std::clamp(static_cast<int>(share - before.begin()), best[stage - 1] + 1,
                             layers - stages + stage);
  }
  // Shifting a run of bounds by one takes a layer from one stage, and gives one to another.
  bool has_improved = true;
  while (has_improved) {
    has_improved = false;
    for (int first = 1; first < stages; ++first) {
      for (const int shift : {-1, 1}) {
        std::vector<int> trial = best;
        for (int last = first; last < stages; ++last) {
          trial[last] += shift;
          const bool has_empty_stage =
              std::ranges::adjacent_find(trial, std::greater_equal()) != trial.end();
          if (has_empty_stage || score(trial) >= score(best)) continue;
          best = trial;
          has_improved = true;
        }
      }
    }
  }
  return best;
}

}  // namespace stretto::detail::pipeline
