#pragma once

#include "pipeline/patterns.h"
#include "pipeline/simulate.h"

namespace stretto::detail::pipeline {

// Allows for rounding errors in sums of memory.
inline constexpr double kMemorySlack = 1e-9;

// Returns the best schedule with one stage on each rank that a bounded search finds. The search
// counts its steps and reads no clock, so every rank finds the same schedule. The result is never
// worse than ZB-H1 or ZB-H2, where those fit into `memory`.
Schedule search(ScheduleSize size, const Costs& costs, double memory, bool step_barrier);

// The same for the stages r and 2 * ranks - 1 - r on each rank r. The result is never worse than
// ZB-V, V-Half or V-Min, where those fit.
Schedule search_v(ScheduleSize size, const Costs& costs, double memory, bool step_barrier);

}  // namespace stretto::detail::pipeline
