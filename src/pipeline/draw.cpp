#include "pipeline/draw.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <string_view>
#include <vector>

#include "base/text.h"

namespace stretto::detail::pipeline {
namespace {

struct Style {
  std::string_view meaning;
  // A rank's stages alternate between two shades.
  std::array<std::string_view, 2> fill;
  std::array<int, 2> terminal_colour;
};

// The styles are indexed by Kind.
constexpr std::array<Style, 4> kStyles = {{
    {"F forward", {"#9ecae1", "#5fa8d6"}, {153, 75}},
    {"I input gradient", {"#fdd0a2", "#fda55b"}, {223, 215}},
    {"W weight gradient", {"#c7e9c0", "#7cc87c"}, {157, 114}},
    {"B whole backward", {"#dadaeb", "#aaa6d2"}, {189, 147}},
}};

// One computation. Its edges are measured in characters from the start of the step.
struct Box {
  const Action* action;
  int rank;
  int shade;
  double left;
  double right;

  const Style& style() const { return kStyles.at(static_cast<std::size_t>(action->kind)); }
};

struct Chart {
  std::vector<Box> boxes;
  double width = 0;
  double makespan = 0;
};

// The scale gives the shortest action room for its name. An action that takes less than a quarter
// of the typical time does not count, because it would stretch the whole chart.
Chart lay_out(const Schedule& schedule, const Costs& costs) {
  const Simulation simulation = simulate(schedule, costs);
  const Action widest = {schedule.stages() - 1, Kind::kForward, schedule.microbatches() - 1};
  const double typical =
      simulation.makespan * schedule.ranks() / (3.0 * schedule.stages() * schedule.microbatches());
  double shortest = typical;
  for (const Position position : schedule.order()) {
    if (const double time = costs.of(schedule[position]); time > 0)
      shortest = std::min(shortest, time);
  }
  const double unit = std::max(shortest, typical / 4);
  const double scale = unit > 0 ? static_cast<double>(name_of(widest).size() + 1) / unit : 0;

  Chart chart = {
      .boxes = {}, .width = simulation.makespan * scale, .makespan = simulation.makespan};
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    const std::vector<int> stages = schedule.stages_of(rank);
    for (std::size_t index = 0; index < schedule.rows()[rank].size(); ++index) {
      const Action& action = schedule.rows()[rank][index];
      const Span span = simulation.spans[rank][index];
      if (span.end == span.start) continue;
      const auto shade = (std::ranges::lower_bound(stages, action.stage) - stages.begin()) % 2;
      chart.boxes.push_back(
          {&action, rank, static_cast<int>(shade), span.start * scale, span.end * scale});
    }
  }
  return chart;
}

}  // namespace

std::string draw_text(const Schedule& schedule, const Costs& costs, int columns, bool colour) {
  constexpr double kMaxCharacters = 4e6;
  const Chart chart = lay_out(schedule, costs);
  if (chart.width * schedule.ranks() > kMaxCharacters) {
    return "(too large to draw in a terminal; --svg can)\n";
  }
  const std::size_t width = std::lround(chart.width);
  std::vector<std::string> lines(schedule.ranks(), std::string(width, '.'));
  std::vector<std::vector<int>> colours(schedule.ranks(), std::vector<int>(width));
  for (const Box& box : chart.boxes) {
    const std::size_t left = std::lround(box.left);
    const std::size_t length = std::lround(box.right) - left;
    std::string label = name_of(*box.action);
    if (label.size() >= length) label = name_of(box.action->kind);
    label.resize(length, colour ? ' ' : '_');
    if (length > 1) label.back() = ' ';
    lines[box.rank].replace(left, length, label);
    std::fill_n(colours[box.rank].begin() + static_cast<std::ptrdiff_t>(left),
                length > 1 ? length - 1 : length, box.style().terminal_colour.at(box.shade));
  }

  const std::size_t margin = cat("rank ", schedule.ranks() - 1, " ").size();
  const std::size_t columns_per_line =
      std::max<std::size_t>(std::max(columns, 0), margin + 20) - margin;
  std::string text;
  for (std::size_t from = 0; from < width; from += columns_per_line) {
    for (int rank = 0; rank < schedule.ranks(); ++rank) {
      std::string name = cat("rank ", rank);
      text += name.append(margin - name.size(), ' ');
      int shown = 0;
      for (std::size_t at = from; at < std::min(width, from + columns_per_line); ++at) {
        if (colour && shown != colours[rank][at]) {
          shown = colours[rank][at];
          text += shown == 0 ? "\033[0m" : cat("\033[30;48;5;", shown, "m");
        }
        text += lines[rank][at];
      }
      text += shown != 0 ? "\033[0m\n" : "\n";
    }
    text += '\n';
  }
  for (const Style& style : kStyles) text += cat(style.meaning, ", ");
  return text + ". idle; a cell is stage, kind, microbatch\n";
}

std::string draw_svg(const Schedule& schedule, const Costs& costs) {
  constexpr double kCharacterPixels = 7;
  constexpr int kRowPixels = 26;
  constexpr int kMarginPixels = 80;
  constexpr int kLegendEntryPixels = 150;
  const Chart chart = lay_out(schedule, costs);
  const auto x_of = [&](double characters) {
    return kMarginPixels + std::lround(characters * kCharacterPixels);
  };
  const int bottom = kRowPixels * schedule.ranks() + 6;
  const auto width = std::max<long>(x_of(chart.width), kMarginPixels + 4 * kLegendEntryPixels) + 10;
  const auto label = [](long x, int y, const std::string& words, std::string_view anchor) {
    return cat(R"(<text x=")", x, R"(" y=")", y, R"(" text-anchor=")", anchor, R"(">)", words,
               "</text>\n");
  };
  const auto rectangle = [](long x, int y, long length, std::string_view fill,
                            std::string_view title) {
    return cat(R"(<rect x=")", x, R"(" y=")", y, R"(" width=")", length, R"(" height="22" fill=")",
               fill, R"(" stroke="#fff"><title>)", title, "</title></rect>\n");
  };

  std::string svg =
      cat(R"(<svg xmlns="http://www.w3.org/2000/svg" width=")", width, R"(" height=")", bottom + 56,
          R"(" font-family="monospace" font-size="11">)", "\n",
          R"(<rect width="100%" height="100%" fill="#fff"/>)", "\n");
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    svg += label(kMarginPixels - 8, kRowPixels * rank + 21, cat("rank ", rank), "end");
    svg += rectangle(kMarginPixels, kRowPixels * rank + 6, x_of(chart.width) - kMarginPixels,
                     "#f0f0f0", "idle");
  }
  for (const Box& box : chart.boxes) {
    const std::string name = name_of(*box.action);
    svg += rectangle(x_of(box.left), kRowPixels * box.rank + 6, x_of(box.right) - x_of(box.left),
                     box.style().fill.at(box.shade), name);
    if (box.right - box.left < static_cast<double>(name.size())) continue;
    svg += label(x_of((box.left + box.right) / 2), kRowPixels * box.rank + 21, name, "middle");
  }
  svg += label(kMarginPixels, bottom + 12, "0", "start");
  svg += label(x_of(chart.width), bottom + 12, cat(chart.makespan), "end");
  long x = kMarginPixels;
  for (const Style& style : kStyles) {
    svg += rectangle(x, bottom + 24, 22, style.fill[0], style.meaning);
    svg += label(x + 26, bottom + 39, std::string(style.meaning), "start");
    x += kLegendEntryPixels;
  }
  return svg + "</svg>\n";
}

}  // namespace stretto::detail::pipeline
