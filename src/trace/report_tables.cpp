// The tables of the HTML report that need single calls, and so are no part of the summary.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "trace/disagreement.h"
#include "trace/export.h"
#include "trace/exposure.h"
#include "trace/json_out.h"
#include "trace/steps.h"
#include "trace/summary.h"

namespace stretto::detail::trace {
namespace {

constexpr std::size_t kMaxInMatrix = 256;
constexpr std::size_t kSlowestShown = 10;

Time overlap(Interval a, Interval b) {
  return std::max<Time>(std::min(a.end, b.end) - std::max(a.begin, b.begin), 0);
}

// The bytes that a rank sent, by receiver. An all-reduce counts as a reduce-scatter and an
// all-gather.
std::map<int, double> bytes_sent(const Trace& trace, const RankTrace& rank) {
  std::map<int, double> sent;
  std::map<std::uint32_t, double> to_each;
  for (const Entry& entry : rank.calls) {
    const std::vector<int>& members = trace.group_of(entry.channel).ranks;
    const auto item = static_cast<double>(size_of(entry.signature.dtype));
    const Op op = entry.op();
    if (entry.has(Entry::kNoRoot) || op == Op::kRecv) continue;
    if (op == Op::kSend || has_root(op) || !rank.details_of(entry).in_splits.empty()) {
      for (int group_rank = 0; group_rank < std::ssize(members); ++group_rank) {
        sent[members[group_rank]] +=
            item * static_cast<double>(send_count(trace, {&rank, &entry}, group_rank));
      }
    } else {
      // The share of its input that the rank sends to each peer.
      double share = 1 / static_cast<double>(members.size());
      if (op == Op::kAllReduce) share *= 2;
      if (op == Op::kAllGather) share = 1;
      to_each[entry.channel] += item * static_cast<double>(entry.in) * share;
    }
  }
  for (const auto& [channel, bytes] : to_each) {
    for (const int member : trace.group_of(channel).ranks) sent[member] += bytes;
  }
  sent[rank.rank] = 0;
  return sent;
}

void write_traffic(JsonOut& out, const Trace& trace) {
  if (!trace.knows_groups || trace.ranks.size() > kMaxInMatrix) return;
  for (const auto& [number, rank] : trace.ranks) {
    if (rank.only_unfinished) continue;
    const std::map<int, double> sent = bytes_sent(trace, rank);
    for (const auto& [receiver, bytes] : sent) {
      if (bytes > 0 && trace.ranks.contains(receiver)) out.array(number, receiver, bytes);
    }
  }
}

// nccl-tests' factor for bus bandwidth, which turns a call's bytes into the least that must cross
// each rank's link.
double bus_factor(Op op, std::size_t size) {
  const double share_of_others = static_cast<double>(size - 1) / static_cast<double>(size);
  if (op == Op::kAllReduce) return 2 * share_of_others;
  return input_is_per_peer(op) || output_is_per_peer(op) ? share_of_others : 1;
}

// A call's time runs from the last rank's start, since what comes before is waiting. Hosts' clocks
// differ, so the shortest time of any rank stands for that.
void write_bandwidths(JsonOut& out, const Trace& trace) {
  struct Sample {
    double bytes_per_second;
    double seconds;
  };
  std::map<std::pair<Op, int>, std::vector<Sample>> samples;
  const auto add = [&](const Entry& largest, Time time, std::size_t size) {
    if (time <= 0 || time == kMaxTime || largest.bytes() == 0 || size < 2) return;
    const double bytes = static_cast<double>(largest.bytes()) *
                         (trace.knows_groups ? bus_factor(largest.op(), size) : 1);
    samples[{largest.op(), size_class_of(largest)}].push_back(
        {bytes / to_seconds(time), to_seconds(time)});
  };
  const auto time_of = [](const Entry& entry) {
    return entry.state == State::kDone && entry.is_timed() ? entry.finished - entry.started
                                                           : kMaxTime;
  };
  for_each_collective(trace, [&](std::uint32_t channel, std::span<const RankCall> participants) {
    const Entry* largest = &any_entry(participants);
    Time shortest = kMaxTime;
    for (const auto& [rank, entry] : participants) {
      if (entry == nullptr) continue;
      if (entry->bytes() > largest->bytes()) largest = entry;
      shortest = std::min(shortest, time_of(*entry));
    }
    add(*largest, shortest, trace.group_of(channel).ranks.size());
    return true;
  });
  for (const auto& [send, receive] : pair_sends_and_recvs(trace)) {
    if (send.entry == nullptr || receive.entry == nullptr || time_of(*receive.entry) == kMaxTime)
      continue;
    // A send may end as soon as it is buffered, so only the receive's end counts.
    add(*send.entry,
        receive.entry->finished - std::max(send.entry->started, receive.entry->started), 2);
  }
  if (!trace.knows_groups) {
    for (const auto& [number, rank] : trace.ranks) {
      for (const Entry& entry : rank.calls) add(entry, time_of(entry), 2);
    }
  }
  for (auto& [key, all] : samples) {
    std::ranges::sort(all, {}, &Sample::bytes_per_second);
    out.object("operation", name_of(key.first), "most_bytes", most_bytes_of(key.second), "calls",
               all.size(), "seconds", all[all.size() / 2].seconds, "median",
               all[all.size() / 2].bytes_per_second, "best", all.back().bytes_per_second);
  }
}

// What each rank did during the steady steps, or during the whole trace if it has no steps.
class SteadyTimes {
 public:
  explicit SteadyTimes(const Trace& trace)
      : trace_(trace),
        steps_(steps_of(trace)),
        window_(steps_.all.empty() ? trace.span() : steps_.steady()) {
    for (const auto& [number, rank] : trace.ranks) add_rank(rank);
  }

  double seconds() const { return to_seconds(window_.length()); }

  void write_ranks(JsonOut& out) const {
    for (const auto& [number, rank] : trace_.ranks) {
      out.object("rank", number, "waited", to_seconds(waited_.at(number)),
                 [&, &rank = rank] { write_bubble(out, rank); });
    }
  }

  // Of a collective, only the rank that was held longest is listed.
  void write_slowest(JsonOut& out) {
    std::ranges::stable_sort(slowest_, std::greater(), &SlowCall::time);
    std::set<std::pair<std::uint32_t, std::uint64_t>> collectives;
    std::size_t shown = 0;
    for (const auto& [time, call] : slowest_) {
      const Entry& entry = *call.entry;
      if (!is_transfer(entry.op()) && entry.number != 0 &&
          !collectives.insert({entry.channel, entry.number}).second)
        continue;
      if (shown++ == kSlowestShown) return;
      out.object("rank", call.rank->rank, "seconds", to_seconds(time), "begin",
                 entry.started - origin_, "end", entry.finished - origin_, "call",
                 trace_.describe(entry), "where", trace_.where(entry), "label",
                 call.rank->details_of(entry).label, "site",
                 trace_.sites[entry.site].text.describe());
    }
  }

 private:
  struct SlowCall {
    Time time;
    RankCall call;
  };

  // Calls are ranked by how long they kept their rank waiting. If the trace does not tell that,
  // they are ranked by their duration.
  void add_rank(const RankTrace& rank) {
    std::map<const Entry*, Time> times;
    Time& waited = waited_[rank.rank];
    for_each_stretch(rank, [&](const Stretch& stretch) {
      const Time time = stretch.is_exposed ? overlap(stretch.time, window_) : 0;
      waited += time;
      if (time > 0) times[stretch.call] += time;
    });
    std::vector<SlowCall> calls;
    for (const Entry& entry : rank.calls) {
      const auto found = times.find(&entry);
      if (found != times.end()) calls.push_back({found->second, {&rank, &entry}});
      if (!rank.tells_waits && entry.is_timed() &&
          overlap({entry.started, entry.finished}, window_) > 0)
        calls.push_back({entry.finished - entry.started, {&rank, &entry}});
    }
    std::ranges::stable_sort(calls, std::greater(), &SlowCall::time);
    calls.resize(std::min(calls.size(), kSlowestShown), {});
    slowest_.insert(slowest_.end(), calls.begin(), calls.end());
  }

  // As in a simulated schedule, a step counts from the rank's own first action to its own last.
  void write_bubble(JsonOut& out, const RankTrace& rank) const {
    if (rank.actions.empty()) return;
    std::map<std::size_t, std::vector<Interval>> by_step;
    for (const Span& action : rank.actions) {
      if (overlap(action.time, window_) == 0) continue;
      const auto& own = rank.steps;
      const auto after = std::ranges::upper_bound(own, action.time.begin, {},
                                                  [](const Span& step) { return step.time.begin; });
      // The steps of different ranks overlap a little, so this rank's own steps decide whether the
      // action is in a steady one.
      if (own.size() != steps_.all.size() || own.empty() ||
          static_cast<std::size_t>(after - own.begin()) > steps_.first_steady)
        by_step[after - own.begin()].push_back(action.time);
    }
    double work = 0;
    double span = 0;
    for (auto& [step, actions] : by_step) {
      merge_intervals(actions);
      for (const Interval action : actions) work += to_seconds(action.length());
      span += to_seconds(actions.back().end - actions.front().begin);
    }
    if (span > 0) out.members("computed", work, "bubble_rate", 1 - work / span);
  }

  const Trace& trace_;
  Steps steps_;
  Interval window_;
  Time origin_ = trace_.span().begin;
  std::map<int, Time> waited_;
  std::vector<SlowCall> slowest_;
};

}  // namespace

std::string to_tables(const Trace& trace) {
  SteadyTimes steady(trace);
  JsonOut out;
  const auto list = [&](const auto& write) { return [&out, write] { out.array(write); }; };
  out.object("knows_groups", trace.knows_groups, "steady_seconds", steady.seconds(), "ranks",
             list([&] { steady.write_ranks(out); }), "slowest",
             list([&] { steady.write_slowest(out); }), "bandwidths",
             list([&] { write_bandwidths(out, trace); }), "traffic",
             list([&] { write_traffic(out, trace); }));
  return out.text();
}

}  // namespace stretto::detail::trace
