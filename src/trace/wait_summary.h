#pragma once

// The graph of waits in a form that is small enough to draw, for any number of ranks.

#include <set>
#include <string>
#include <vector>

#include "trace/stuck_call_graph.h"

namespace stretto::detail::trace {

// The ranks that are held in the same operation, in groups of one name, equally far from the cause.
struct WaitingRanks {
  std::vector<int> ranks = {};
  std::string call = {};  // It is empty for ranks that are in no call.
  std::string site = {};
  bool are_suspects = false;
  int distance = 0;                   // The number of calls between them and the cause.
  std::set<std::size_t> awaits = {};  // Indices into the summary.
};

using WaitSummary = std::vector<WaitingRanks>;

// `suspects` is sorted. The result is empty if no call is stuck.
WaitSummary summarise_waits(const Trace& trace, std::span<const StuckCall> calls,
                            const StuckCallGraph& graph, const std::vector<int>& suspects);

}  // namespace stretto::detail::trace
