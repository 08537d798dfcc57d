#include <cmath>
#include <set>

#include "base/text.h"
#include "trace/doctor.h"

namespace stretto::detail::trace {
namespace {

constexpr double kLeastShare = 0.1;
constexpr double kLeastSeconds = 0.1;

struct Lateness {
  double cost = 0;  // In seconds: how much later it came than the last of the others.
  std::uint64_t calls = 0;
  Time worst = 0;
  const Entry* worst_call = nullptr;
};

}  // namespace

std::optional<Finding> find_straggler(const Trace& trace) {
  if (!trace.timed()) return std::nullopt;
  std::map<int, Lateness> by_rank;
  std::set<std::uint32_t> begun;
  std::uint64_t calls = 0;
  for_each_collective(trace, [&](std::uint32_t channel, std::span<const Party> parties) {
    const auto lacks = [](Party party) {
      return party.entry == nullptr || party.entry->started == 0;
    };
    // Ranks start at different times, so a channel's first call does not count.
    if (parties.size() < 2 || std::ranges::any_of(parties, lacks) || begun.insert(channel).second)
      return true;
    ++calls;
    const Party last =
        std::ranges::max(parties, {}, [](Party party) { return party.entry->started; });
    Time ready = 0;  // When all others had nothing else to do.
    for (const auto& [rank, entry] : parties) {
      const bool shows_waits = trace.format != Format::kFlightRecorder && rank->kernels.empty();
      const Time waits = !shows_waits ? 0 : entry->waited != 0 ? entry->waited : kLatest;
      if (rank != last.rank) ready = std::max({ready, entry->started, waits});
    }
    if (const Time late = last.entry->started - ready; late > 0) {
      Lateness& own = by_rank[last.rank->rank];
      own = {own.cost + to_seconds(late), own.calls + 1, std::max(own.worst, late),
             late > own.worst ? last.entry : own.worst_call};
    }
    return true;
  });
  if (by_rank.empty()) return std::nullopt;
  const auto [rank, worst] =
      *std::ranges::max_element(by_rank, {}, [](const auto& pair) { return pair.second.cost; });
  const double span = to_seconds(trace.span().end - trace.span().begin);
  const auto rivals = [&, &worst = worst](const auto& pair) {
    return 3 * pair.second.cost > worst.cost;
  };
  if (worst.cost < std::max(kLeastSeconds, kLeastShare * span) ||
      std::ranges::count_if(by_rank, rivals) > 1) {
    return std::nullopt;
  }
  return Finding{
      "straggler",
      {rank},
      cat("Rank ", rank, " is a straggler: it came last to ", worst.calls, " of ", calls,
          " calls, which cost the others ", std::round(worst.cost * 1e3) / 1e3, " s, or ",
          std::round(100 * worst.cost / span), "% of the time recorded. It was latest, by ",
          seconds(Duration(worst.worst)), ", to ", trace.name_of(worst.worst_call->channel),
          ", call ", worst.worst_call->number, ": ", trace.describe(*worst.worst_call), ".")};
}

}  // namespace stretto::detail::trace
