#include "trace/deaths.h"

#include <algorithm>
#include <iterator>
#include <set>

namespace stretto::detail::trace {
namespace {

// Stretto ends a wait for a dead rank within milliseconds. So if the wait went on until its
// timeout, or until the waiting rank was killed itself, the absent ranks were alive during it.
bool were_absent_ranks_alive(const StuckCall& call) {
  const Entry& entry = call.entry();
  if (entry.is_open()) return call.waiting[0].rank->exit_state == ExitState::kKilled;
  // The watcher does not learn why a call has failed.
  return !entry.has(Entry::kFailedEarly) && (entry.signature.flags & Signature::kWatched) == 0;
}

// The ranks whose end came after the trouble had begun.
std::set<int> ended_afterwards(const Trace& trace, const Faults& faults) {
  std::set<int> ranks;
  for (const StuckCall& call : faults.stuck_calls) {
    const bool awaits_a_rank = !call.absent.empty() || !call.unknown.empty();
    for (const auto& [rank, entry] : call.waiting) {
      if (awaits_a_rank || entry->state == State::kFailed) ranks.insert(rank->rank);
    }
    if (!were_absent_ranks_alive(call)) continue;
    for (const int rank : call.absent) {
      if (trace.ranks.at(rank).exit_state == ExitState::kKilled) ranks.insert(rank);
    }
  }
  for (const auto& [number, rank] : trace.ranks) {
    if (!rank.first_error.empty()) ranks.insert(number);
  }
  return ranks;
}

std::set<int> needed_by_stuck_calls(const Faults& faults) {
  std::set<int> ranks;
  for (const StuckCall& call : faults.stuck_calls) {
    ranks.insert(call.absent.begin(), call.absent.end());
    ranks.insert(call.unlisted.begin(), call.unlisted.end());
    for (const RankCall& participant : call.waiting) ranks.insert(participant.rank->rank);
  }
  return ranks;
}

}  // namespace

Deaths deaths_in(const Trace& trace, const Faults& faults) {
  Deaths deaths;
  if (trace.format != Format::kRecord || !faults.mismatches.empty()) return deaths;
  const std::set<int> innocent = ended_afterwards(trace, faults);
  for (const auto& [number, rank] : trace.ranks) {
    if (innocent.contains(number)) continue;
    if (rank.exit_state == ExitState::kError) deaths.raised.push_back(number);
    if (rank.exit_state == ExitState::kKilled) deaths.killed.push_back(number);
  }
  const std::set<int> needed = needed_by_stuck_calls(faults);
  const auto was_killed_by_launcher = [&](int rank) {
    return !deaths.raised.empty() || (!needed.empty() && !needed.contains(rank));
  };
  std::ranges::copy_if(deaths.killed, std::back_inserter(deaths.killed_by_launcher),
                       was_killed_by_launcher);
  std::erase_if(deaths.killed, was_killed_by_launcher);
  return deaths;
}

}  // namespace stretto::detail::trace
