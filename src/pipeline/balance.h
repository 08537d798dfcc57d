#pragma once

#include <vector>

#include "pipeline/schedule.h"
#include "stretto/export.h"

namespace stretto::detail::pipeline {

// Cuts a row of layers with these costs into the schedule's stages, with at least one in each.
// Stage s gets the layers from result[s] up to result[s + 1]. The busiest rank limits the
// throughput and the slowest stage makes the bubbles, so it seeks the least sum of the two.
STRETTO_API std::vector<int> balance_stages(const std::vector<double>& costs,
                                            const Schedule& schedule);

}  // namespace stretto::detail::pipeline
