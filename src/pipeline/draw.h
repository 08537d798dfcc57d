#pragma once

#include <array>
#include <string>
#include <string_view>

#include "pipeline/schedule.h"
#include "pipeline/simulate.h"
#include "stretto/export.h"

namespace stretto::detail::pipeline {

struct Style {
  std::string_view meaning;
  // A rank's stages alternate between two shades.
  std::array<std::string_view, 2> fill;
  std::array<int, 2> terminal_colour;
};

// The styles are indexed by Kind.
inline constexpr std::array<Style, 4> kStyles = {{
    {"F forward", {"#9ecae1", "#5fa8d6"}, {153, 75}},
    {"I input gradient", {"#fdd0a2", "#fda55b"}, {223, 215}},
    {"W weight gradient", {"#c7e9c0", "#7cc87c"}, {157, 114}},
    {"B whole backward", {"#dcb4ee", "#bd86dc"}, {183, 141}},
}};

// Draws a line for each rank, with time running to the right and wrapped at `columns`.
STRETTO_API std::string draw_text(const Schedule& schedule, const Costs& costs, int columns,
                                  bool colour);

STRETTO_API std::string draw_svg(const Schedule& schedule, const Costs& costs);

}  // namespace stretto::detail::pipeline
