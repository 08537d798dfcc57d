#pragma once

#include "pipeline/patterns.h"
#include "pipeline/simulate.h"

namespace stretto::detail::pipeline {

// For rounding errors in sums of memory.
inline constexpr double kMemorySlack = 1e-9;

// The best schedule with one stage a rank that a bounded search finds. It counts steps and reads no
// clock, so every rank finds the same one. It is never worse than ZB-H1 or ZB-H2 where those fit.
Schedule search(ScheduleSize size, const Costs& costs, double memory, bool step_barrier);

}  // namespace stretto::detail::pipeline
