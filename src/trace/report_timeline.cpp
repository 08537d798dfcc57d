// The timeline of the HTML report. Its times are nanoseconds from the start of the trace.

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "pipeline/draw.h"
#include "trace/export.h"
#include "trace/exposure.h"
#include "trace/json_out.h"
#include "trace/lanes.h"
#include "trace/steps.h"

namespace stretto::detail::trace {
namespace {

// The most calls that are drawn over all ranks. The same limit holds for each other kind of bar.
constexpr std::size_t kMaxDrawn = 100'000;
constexpr std::size_t kMaxLanes = 1024;

// Joins ever wider gaps until few enough intervals are left.
std::vector<Interval> thinned(std::vector<Interval> intervals, Time from, std::size_t most) {
  std::erase_if(intervals, [&](Interval each) { return each.end < from; });
  for (Time gap = 1000; intervals.size() > most; gap *= 2) merge_intervals(intervals, gap);
  return intervals;
}

class TimelineWriter {
 public:
  explicit TimelineWriter(const Trace& trace) : trace_(trace), span_(trace.span()) {}

  std::string write(const std::vector<int>& suspects) && {
    // The suspects are drawn in any case.
    std::vector<const RankTrace*> drawn;
    drawn.reserve(trace_.ranks.size());
    for (const auto& [number, rank] : trace_.ranks) drawn.push_back(&rank);
    std::ranges::stable_partition(drawn, [&](const RankTrace* rank) {
      return std::ranges::binary_search(suspects, rank->rank);
    });
    drawn.resize(std::min(drawn.size(), kMaxLanes));
    std::ranges::sort(drawn, {}, &RankTrace::rank);
    const Steps steps = steps_of(trace_);
    const auto write_ranks = [&] {
      for (const RankTrace* rank : drawn) write_rank(*rank, kMaxDrawn / drawn.size());
    };
    const auto write_steps = [&] {
      for (const Interval step : steps.all)
        out_.array(step.begin - span_.begin, step.end - span_.begin);
    };
    const auto write_kinds = [&] {
      for (const pipeline::Style& style : pipeline::kStyles)
        out_.object("meaning", style.meaning, "shades", style.fill);
    };
    out_.object(
        "timed", trace_.timed(), "end", span_.length(), "left_out",
        trace_.ranks.size() - drawn.size(), "steps", [&] { out_.array(write_steps); },
        "first_steady", steps.first_steady, "inferred", steps.are_inferred, "kinds",
        [&] { out_.array(write_kinds); }, "ranks", [&] { out_.array(write_ranks); }, "texts",
        [&] { write_texts(); });
    return out_.text();
  }

 private:
  // Each different text is written once, and is referred to by its number.
  std::size_t number_of(std::string_view text) {
    return texts_.try_emplace(std::string(text), texts_.size()).first->second;
  }

  void write_texts() {
    std::vector<std::string_view> ordered(texts_.size());
    for (const auto& [text, index] : texts_) ordered[index] = text;
    out_.add(ordered);
  }

  // The page does not draw `waited`. It is written so that the columns keep their released order.
  void write_bar(const RankTrace& rank, const Bar& bar) {
    const Entry& entry = *bar.entry;
    out_.array(bar.row, bar.time.begin - span_.begin, bar.time.end - span_.begin,
               entry.waited != 0 ? entry.waited - span_.begin : -1, entry.number,
               number_of(entry.operation()),
               number_of(cat(trace_.describe(entry), " in ", trace_.name_of(entry.channel))),
               number_of(rank.details_of(entry).label), number_of(state_of(entry)),
               number_of(trace_.sites[entry.site].text.describe()));
  }

  // The exposed stretches, each with its operation. A GPU's may be very many and short.
  void write_exposed(const RankTrace& rank, Time from, std::size_t most) {
    std::map<std::string_view, std::vector<Interval>> by_operation;
    for_each_stretch(rank, [&](const Stretch& stretch) {
      if (stretch.is_exposed && stretch.time.end >= from)
        by_operation[stretch.call->operation()].push_back(stretch.time);
    });
    for (auto& [operation, intervals] : by_operation) {
      for (const Interval each : thinned(std::move(intervals), from, most))
        out_.array(each.begin - span_.begin, each.end - span_.begin, number_of(operation));
    }
  }

  void write_rank(const RankTrace& rank, std::size_t most) {
    const Lane lane = lay_out(trace_, rank, span_.end, most);
    const Time from = lane.bars.size() < rank.calls.size() ? lane.bars.front().time.begin : 0;
    const auto bars = [&] {
      for (const Bar& bar : lane.bars) write_bar(rank, bar);
    };
    const auto computing = [&] {
      for (const Interval each : thinned(rank.computing, from, most))
        out_.array(each.begin - span_.begin, each.end - span_.begin);
    };
    const auto actions = [&] {
      for (const auto& [time, label] :
           std::span(rank.actions).last(std::min(rank.actions.size(), most)))
        out_.array(time.begin - span_.begin, time.end - span_.begin, number_of(label));
    };
    out_.object(
        "rank", rank.rank, "calls", rank.calls.size(), "tells_waits", rank.tells_waits, "rows",
        lane.rows, "bars", [&] { out_.array(bars); }, "exposed",
        [&] { out_.array([&] { write_exposed(rank, from, most); }); }, "computing",
        [&] { out_.array(computing); }, "actions", [&] { out_.array(actions); });
  }

  const Trace& trace_;
  Interval span_;
  JsonOut out_;
  std::map<std::string, std::size_t> texts_;
};

}  // namespace

std::string to_timeline(const Trace& trace, const std::vector<int>& suspects) {
  return TimelineWriter(trace).write(suspects);
}

}  // namespace stretto::detail::trace
