#pragma once

#include <vector>

#include "pipeline/schedule.h"
#include "stretto/export.h"

namespace stretto::detail::pipeline {

// Divides a sequence of layers with these costs among the schedule's stages, with at least one in
// each. Stage s gets the layers from result[s] up to result[s + 1]. The busiest rank limits the
// throughput, and the slowest stage makes the bubbles, so a local search minimises the sum of those
// two costs.
STRETTO_API std::vector<int> balance_stages(const std::vector<double>& costs,
                                            const Schedule& schedule);

}  // namespace stretto::detail::pipeline
