// A slow rank makes its partners late for their next calls too, so which rank comes last says
// little. But all other ranks wait for the slow one, directly or not, while it waits for nobody. So
// the straggler is the rank that waits least.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "trace/doctor.h"

namespace stretto::detail::trace {
namespace {

constexpr double kMinShare = 0.1;
constexpr double kMinSeconds = 0.1;

struct WaitStatistics {
  void add(Time span) {
    seconds += to_seconds(std::max<Time>(span, 0));
    longest = std::max(longest, span);
  }

  // A single long pause, as for a checkpoint, must not make a rank a straggler.
  double without_longest() const { return seconds - to_seconds(longest); }

  double seconds = 0;
  Time longest = 0;
  std::uint64_t collectives = 0;
  std::uint64_t came_last = 0;
};

// Adds up a rank's waits within the window, counting overlaps once. Ranks start at different times,
// so a channel's first call does not count.
void add_own_waits(const RankTrace& rank, Interval window, WaitStatistics& waiting) {
  std::set<std::uint32_t> begun;
  Time counted = window.begin;
  for (const Entry& entry : rank.calls) {
    const Time waits = rank.on_gpu ? entry.started : entry.waited;
    if (begun.insert(entry.channel).second || waits == 0 || entry.finished == 0) continue;
    const Time end = std::min(entry.finished, window.end);
    waiting.add(end - std::max({waits, entry.started, counted}));
    if (waits < end) counted = std::max(counted, end);
  }
}

}  // namespace

std::optional<Finding> find_straggler(const Trace& trace) {
  // A flight-recorder dump tells only when calls began. There, a rank is taken to wait from its own
  // start of a call until the last rank's.
  const bool shows_waits = trace.format != Format::kFlightRecorder;
  Interval window = trace.span();
  std::map<int, WaitStatistics> by_rank;
  for (const auto& [number, rank] : trace.ranks) {
    if (rank.calls.size() < 2) continue;
    by_rank[number] = {};
    window = {std::max(window.begin, rank.calls.front().issued),
              std::min(window.end, std::max(rank.calls.back().issued, rank.calls.back().finished))};
  }
  if (!trace.timed() || by_rank.size() < 2) return std::nullopt;
  std::set<std::uint32_t> begun;
  for_each_collective(trace, [&](std::uint32_t channel, std::span<const RankCall> participants) {
    const auto lacks = [&](RankCall participant) {
      return participant.entry == nullptr || participant.entry->started == 0 ||
             !by_rank.contains(participant.rank->rank);
    };
    if (participants.size() < 2 || std::ranges::any_of(participants, lacks) ||
        begun.insert(channel).second)
      return true;
    const RankCall last = std::ranges::max(
        participants, {}, [](RankCall participant) { return participant.entry->started; });
    ++by_rank[last.rank->rank].came_last;
    for (const auto& [rank, entry] : participants) {
      ++by_rank[rank->rank].collectives;
      if (!shows_waits) by_rank[rank->rank].add(last.entry->started - entry->started);
    }
    return true;
  });
  for (auto& [number, waiting] : by_rank) {
    if (shows_waits) add_own_waits(trace.ranks.at(number), window, waiting);
  }
  std::vector<std::pair<int, WaitStatistics>> order(by_rank.begin(), by_rank.end());
  std::ranges::sort(order, {}, [](const auto& pair) { return pair.second.without_longest(); });
  const auto& [rank, own] = order[0];
  const double span = to_seconds(std::max<Time>(window.end - window.begin, 1));
  if (order[1].second.without_longest() - own.without_longest() <
      std::max(kMinSeconds, kMinShare * span))
    return std::nullopt;
  const double cost = std::max(order[1].second.seconds - own.seconds,
                               order[1].second.without_longest() - own.without_longest());
  std::string text = cat("Rank ", rank, " is a straggler: every other rank waited about ",
                         std::round(cost * 1e3) / 1e3, " s longer than it did, or more, which is ",
                         std::round(100 * cost / span), "% of the time recorded.");
  if (own.collectives > 0)
    text += cat(" It came last to ", own.came_last, " of its ", own.collectives, " collectives.");
  return Finding{"straggler", {rank}, text};
}

}  // namespace stretto::detail::trace
