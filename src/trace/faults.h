#pragma once

// The faults that single calls show: mismatches, stuck calls, and ranks that call from different
// lines. StuckCallGraph and find_causes combine them.

#include <set>
#include <string>
#include <vector>

#include "call/site_wording.h"
#include "trace/trace.h"

namespace stretto::detail::trace {

// A collective, or a send with its receive, that some rank has issued and not finished. Each of the
// other ranks that it needs is in one of the four lists.
struct StuckCall {
  const Entry& entry() const { return *waiting[0].entry; }
  // When it failed or timed out, or else kMaxTime.
  Time until() const { return entry().finished != 0 ? entry().finished : deadline; }

  std::vector<RankCall> waiting = {};  // These ranks are stuck in it.
  std::vector<int> absent = {};        // These have not issued it.
  std::vector<int> unlisted = {};      // These have issued it, but do not list it as stuck.
  std::vector<int> finished = {};
  std::vector<int> unknown = {};  // These ranks' files are missing, or do not reach this call.
  Time deadline = kMaxTime;       // It is set only if a rank has arrived after the timeout.
  bool follows_mismatch = false;  // It is a mismatch itself, or comes after one on its channel.
};

// The first collective of a channel on which the ranks disagree, or a receive that does not fit.
struct CallMismatch {
  std::vector<RankCall> calls;
  // The ranks by their version of the call, for the versions that are the rarest.
  std::vector<std::vector<int>> rarest;
  std::string text;
};

// A collective that the ranks made from different lines, after one that they made from the same.
struct Parting {
  const Entry* entry;
  std::vector<int> fewest;  // The ranks at the rarest site.
  std::string text;
};

// Each list has the earliest first.
struct Faults {
  std::vector<CallMismatch> mismatches;
  std::vector<StuckCall> stuck_calls;
  std::vector<Parting> partings;
  // Other dumps show that these ranks went on after they had written theirs.
  std::set<int> outdated;
};

Faults faults_in(const Trace& trace);

SitesByRank sites_of(const Trace& trace, std::span<const RankCall> calls);

// Whether no rank can finish the operation before all ranks have started it.
constexpr bool needs_all_ranks(Op op) {
  return !has_root(op) && !is_transfer(op) && op != Op::kAllToAll;
}

}  // namespace stretto::detail::trace
