#include "trace/steps.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <tuple>

namespace stretto::detail::trace {
namespace {

constexpr std::size_t kMinSteps = 3;

// A training loop makes each kind of call the same number of times in every step. So of the kinds
// that occur throughout the trace, the number of steps divides most counts, and a kind with exactly
// that count marks the steps. This returns the indices of those calls.
std::vector<std::size_t> calls_that_mark_steps(const RankTrace& rank, bool compare_sizes) {
  std::map<std::tuple<Op, std::uint32_t, std::uint16_t, std::uint64_t>, std::vector<std::size_t>>
      kinds;
  for (std::size_t i = 0; i < rank.calls.size(); ++i) {
    const Entry& entry = rank.calls[i];
    if (entry.part == 0)
      kinds[{entry.op(), entry.channel, entry.site, compare_sizes ? entry.bytes() : 0}].push_back(
          i);
  }
  std::erase_if(kinds, [&](const auto& kind) {
    return kind.second.size() < kMinSteps ||
           3 * (kind.second.back() - kind.second.front()) < rank.calls.size();
  });
  std::map<std::size_t, std::size_t> kinds_by_count;
  for (const auto& [kind, calls] : kinds) ++kinds_by_count[calls.size()];
  // The largest count that divides two thirds of all counts, or else the smallest. The trace may
  // begin or end in the middle of a step.
  std::size_t steps = kinds.empty() ? 0 : kinds_by_count.begin()->first;
  for (const auto& [candidate, ignored] : kinds_by_count) {
    std::size_t fitting = 0;
    for (const auto& [count, number] : kinds_by_count) {
      const std::size_t times = (count + candidate / 2) / candidate;
      if (times > 0 &&
          std::max(count, times * candidate) - std::min(count, times * candidate) <= times)
        fitting += number;
    }
    if (3 * fitting > 2 * kinds.size()) steps = candidate;
  }
  std::vector<std::size_t> marks;
  for (const auto& [kind, calls] : kinds) {
    if (calls.size() == steps && (marks.empty() || calls.front() < marks.front())) marks = calls;
  }
  return marks;
}

// A step begins when the call before its mark has ended, so that it includes the computation that
// leads up to the mark. What follows the last mark may be the end of the program, and is left out.
std::vector<Interval> inferred_steps(const RankTrace& rank) {
  std::vector<std::size_t> marks = calls_that_mark_steps(rank, true);
  if (marks.empty()) marks = calls_that_mark_steps(rank, false);
  std::vector<Interval> steps;
  for (const std::size_t mark : marks) {
    Time begin = rank.calls[mark].issued;
    if (mark > 0)
      begin = std::min(begin, std::max(rank.calls[mark - 1].issued, rank.calls[mark - 1].finished));
    if (!steps.empty()) {
      begin = std::max(begin, steps.back().begin);
      steps.back().end = begin;
    }
    steps.push_back({begin, begin});
  }
  if (!steps.empty()) steps.pop_back();
  return steps;
}

}  // namespace

Interval Steps::steady() const {
  return all.empty() ? Interval() : Interval{all[first_steady].begin, all.back().end};
}

Steps steps_of(const Trace& trace) {
  Steps steps;
  for (const auto& [number, rank] : trace.ranks) {
    if (!steps.all.empty()) break;
    for (const Span& step : rank.steps) steps.all.push_back(step.time);
  }
  std::ranges::sort(steps.all, {}, &Interval::begin);
  // A pipeline's step ends at another time on each rank, so its span is widened to theirs.
  for (const auto& [number, rank] : trace.ranks) {
    if (trace.format != Format::kRecord || rank.steps.size() != steps.all.size()) continue;
    for (std::size_t i = 0; i < steps.all.size(); ++i)
      steps.all[i].end = std::max(steps.all[i].end, rank.steps[i].time.end);
  }
  if (steps.all.empty() && !trace.ranks.begin()->second.only_unfinished) {
    steps.all = inferred_steps(trace.ranks.begin()->second);
    steps.are_inferred = true;
  }
  if (steps.all.size() > 1 && (steps.are_inferred || trace.format != Format::kKineto))
    steps.first_steady = 1;
  return steps;
}

}  // namespace stretto::detail::trace
