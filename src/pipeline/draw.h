#pragma once

#include <string>

#include "pipeline/schedule.h"
#include "pipeline/simulate.h"
#include "stretto/export.h"

namespace stretto::detail::pipeline {

// Draws a line for each rank, with time running to the right and wrapped at `columns`.
STRETTO_API std::string draw_text(const Schedule& schedule, const Costs& costs, int columns,
                                  bool colour);

STRETTO_API std::string draw_svg(const Schedule& schedule, const Costs& costs);

}  // namespace stretto::detail::pipeline
