#include "trace/summary.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "trace/json_out.h"

namespace stretto::detail::trace {
namespace {

// Measures the length of a union of intervals. Those that end before the floor are summed and
// dropped, so memory stays small.
class IntervalUnion {
 public:
  void add(Interval interval) {
    if (interval.end <= interval.begin) return;
    open_.push_back(interval);
    if (open_.size() >= next_merge_) merge();
  }

  // Raises the floor: the caller promises that no later interval begins before this time.
  void advance(Time time) { floor_ = time; }

  double seconds() {
    floor_ = kMaxTime;
    merge();
    return to_seconds(closed_);
  }

 private:
  void merge() {
    std::ranges::sort(open_, {}, &Interval::begin);
    std::vector<Interval> merged;
    for (const Interval& interval : open_) {
      if (merged.empty() || interval.begin > merged.back().end) merged.push_back(interval);
      merged.back().end = std::max(merged.back().end, interval.end);
    }
    open_.clear();
    for (const Interval& interval : merged) {
      if (interval.end <= floor_) {
        closed_ += interval.end - interval.begin;
      } else {
        open_.push_back(interval);
      }
    }
    next_merge_ = 2 * open_.size() + 4096;
  }

  std::vector<Interval> open_;
  std::size_t next_merge_ = 4096;
  Time floor_ = 0;
  Time closed_ = 0;
};

}  // namespace

Totals totals_of(const RankTrace& rank, Format format) {
  Totals totals;
  IntervalUnion busy;
  IntervalUnion waiting;
  IntervalUnion computing;
  IntervalUnion either;
  Time floor = 0;
  for (const Entry& entry : rank.calls) {
    const bool timed = entry.started != 0 && entry.finished >= entry.started;
    // This is log16 of the bytes, rounded up, and at least 1.
    const int size_class =
        static_cast<int>(std::bit_width(std::max<std::uint64_t>(entry.bytes(), 2) - 1) + 3) / 4;
    totals.sums[{entry.op(), entry.channel, size_class}].add(
        {1, static_cast<double>(entry.bytes()),
         timed ? to_seconds(entry.finished - entry.started) : 0});
    if (entry.state != State::kDone && entry.finished == 0) ++totals.unfinished;
    if (!timed) continue;
    totals.timed = true;
    floor = std::max(floor, entry.issued);
    const Time begin = std::max(floor, entry.started);
    busy.advance(floor);
    waiting.advance(floor);
    busy.add({begin, entry.finished});
    if (entry.waited != 0) waiting.add({std::max(begin, entry.waited), entry.finished});
    if (!rank.kernels.empty()) either.add({begin, entry.finished});
  }
  for (const Interval& kernel : rank.kernels) {
    computing.add(kernel);
    either.add(kernel);
  }
  // A flight-recorder dump says neither when the program waited nor when it computed.
  if (format == Format::kFlightRecorder) return totals;
  totals.exposed =
      rank.kernels.empty() ? waiting.seconds() : either.seconds() - computing.seconds();
  totals.hidden = std::max(busy.seconds() - totals.exposed, 0.0);
  return totals;
}

std::string summary_json(const Trace& trace, const std::map<int, Totals>& by_rank) {
  std::map<Op, Totals::Sum> by_operation;
  std::map<std::uint32_t, Totals::Sum> by_channel;
  std::map<int, Totals::Sum> by_size;
  Totals all;
  for (const auto& [rank, totals] : by_rank) {
    for (const auto& [key, sum] : totals.sums) {
      by_operation[std::get<0>(key)].add(sum);
      by_channel[std::get<1>(key)].add(sum);
      by_size[std::get<2>(key)].add(sum);
    }
    all.timed |= totals.timed;
    all.exposed += totals.exposed;
    all.hidden += totals.hidden;
    all.unfinished += totals.unfinished;
  }
  JsonOut out;
  const auto table = [&](const auto& sums, auto name) {
    return [&, name] {
      out.array([&] {
        for (const auto& [key, sum] : sums) {
          out.object([&, &key = key] { name(key); }, "calls", sum.calls, "bytes",
                     static_cast<std::int64_t>(std::min(sum.bytes, 9e18)), "seconds", sum.seconds);
        }
      });
    };
  };
  const auto counts = [&] {
    for (const auto& [op, sum] : by_operation) out.members(name_of(op), sum.calls);
  };
  const auto ranks = [&] {
    for (const auto& [rank, totals] : by_rank) {
      out.object("rank", rank, "exposed_seconds", totals.exposed, "hidden_seconds", totals.hidden);
    }
  };
  const auto operation = [&](Op op) { out.members("operation", name_of(op)); };
  const auto group = [&](std::uint32_t channel) {
    out.members("group", trace.group_of(channel).name, "stream", trace.channels[channel].stream,
                "ranks", trace.group_of(channel).ranks);
  };
  const auto size = [&](int power) { out.members("most_bytes", std::int64_t{1} << 4 * power); };
  out.object(
      "format", name_of(trace.format), "timed", all.timed, "calls", [&] { out.object(counts); },
      "exposed_seconds", all.exposed, "hidden_seconds", all.hidden, "unfinished", all.unfinished,
      "by_operation", table(by_operation, operation), "by_group", table(by_channel, group),
      "by_size", table(by_size, size), "by_rank", [&] { out.array(ranks); }, "notes", trace.notes);
  return out.text();
}

}  // namespace stretto::detail::trace
