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

constexpr double kCharacterPixels = 7;
constexpr double kTickPixels = 70;
constexpr int kRowPixels = 26;
constexpr int kMarginPixels = 80;
constexpr int kLegendEntryPixels = 190;
constexpr std::string_view kIdleFill = "#f0f0f0";

std::string svg_text(long x, int y, std::string_view words, std::string_view anchor) {
  return cat(R"(<text x=")", x, R"(" y=")", y, R"(" text-anchor=")", anchor, R"(">)", words,
             "</text>\n");
}

std::string svg_box(long x, int y, long length, std::string_view fill, std::string_view title,
                    std::string_view stroke = "#fff") {
  return cat(R"(<rect x=")", x, R"(" y=")", y, R"(" width=")", length, R"(" height="22" fill=")",
             fill, R"(" stroke=")", stroke, R"("><title>)", title, "</title></rect>\n");
}

std::string svg_pair(long x, int y, long length) {
  return svg_box(x + 1, y, std::max<long>(length - 2, 1), "none", "overlapped pair", "#000");
}

std::string svg_line(long x1, int y1, long x2, int y2) {
  return cat(R"(<path d="M)", x1, " ", y1, "L", x2, " ", y2, R"(" stroke="#555"/>)", "\n");
}

// The least of 1, 2 and 5 times a power of ten that is not below `least`.
double round_step(double least) {
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= least) return factor * power;
  }
  return 10 * power;
}

std::string svg_legend(int y, double makespan) {
  std::string svg;
  long x = kMarginPixels;
  for (const Style& style : kStyles) {
    svg += svg_box(x, y, 22, style.fill[0], style.meaning) +
           svg_box(x + 22, y, 22, style.fill[1], style.meaning);
    svg += svg_text(x + 48, y + 15, style.meaning, "start");
    x += kLegendEntryPixels;
  }
  y += kRowPixels;
  x = kMarginPixels + kLegendEntryPixels;
  return svg + svg_box(kMarginPixels, y, 44, kIdleFill, "idle") +
         svg_text(kMarginPixels + 48, y + 15, "idle", "start") + svg_pair(x, y, 44) +
         svg_text(x + 48, y + 15, "overlapped pair", "start") +
         svg_text(kMarginPixels, y + 38,
                  cat("A cell is stage, kind, microbatch. A rank's stages are light and dark in "
                      "turn. The step takes ",
                      makespan, "."),
                  "start");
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
  const Chart chart = lay_out(schedule, costs);
  const auto x_of = [&](double characters) {
    return kMarginPixels + std::lround(characters * kCharacterPixels);
  };
  const auto y_of = [](int rank) { return kRowPixels * rank + 6; };
  const int bottom = y_of(schedule.ranks());
  const auto width = std::max<long>(x_of(chart.width), kMarginPixels + 4 * kLegendEntryPixels) + 24;

  // With no width of its own, the picture scales to the window or the page that shows it.
  std::string svg = cat(R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 )", width, " ",
                        bottom + 100, R"(" font-family="monospace" font-size="11">)", "\n",
                        R"(<rect width="100%" height="100%" fill="#fff"/>)", "\n");
  for (int rank = 0; rank < schedule.ranks(); ++rank) {
    svg += svg_text(kMarginPixels - 8, y_of(rank) + 15, cat("rank ", rank), "end");
    svg += svg_box(kMarginPixels, y_of(rank), x_of(chart.width) - kMarginPixels, kIdleFill, "idle");
  }
  for (const Box& box : chart.boxes) {
    const std::string name = name_of(*box.action);
    svg += svg_box(x_of(box.left), y_of(box.rank), x_of(box.right) - x_of(box.left),
                   box.style().fill.at(box.shade), name);
    if (box.right - box.left < static_cast<double>(name.size())) continue;
    svg += svg_text(x_of((box.left + box.right) / 2), y_of(box.rank) + 15, name, "middle");
  }
  for (auto box = chart.boxes.begin(); box != chart.boxes.end(); ++box) {
    if (!box->action->paired) continue;
    // An action that takes no time has no box.
    const auto next = std::next(box);
    const double right =
        next != chart.boxes.end() && next->action == box->action + 1 ? next->right : box->right;
    svg += svg_pair(x_of(box->left), y_of(box->rank), x_of(right) - x_of(box->left));
  }
  svg += svg_line(kMarginPixels, bottom, x_of(chart.width), bottom);
  const double step = round_step(chart.makespan * kTickPixels /
                                 std::max(chart.width * kCharacterPixels, kTickPixels));
  for (int tick = 0; chart.makespan > 0 && tick * step <= chart.makespan * (1 + 1e-9); ++tick) {
    const long x = x_of(tick * step / chart.makespan * chart.width);
    svg +=
        svg_line(x, bottom, x, bottom + 4) + svg_text(x, bottom + 16, cat(tick * step), "middle");
  }
  svg += svg_text(kMarginPixels - 16, bottom + 16, "time", "end");
  return svg + svg_legend(bottom + 28, chart.makespan) + "</svg>\n";
}

}  // namespace stretto::detail::pipeline
