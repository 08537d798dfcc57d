#pragma once

#include <vector>

#include "trace/deaths.h"
#include "trace/faults.h"
#include "trace/stuck_call_graph.h"

namespace stretto::detail::trace {

// The root causes, at which all chains of waiting ranks end. A rank is in at most one of the lists
// of suspects, except that a dead rank may also be absent.
struct Causes {
  // Ranks, and a call that shows their fault.
  struct AtCall {
    const StuckCall* call;
    std::vector<int> ranks;
  };

  struct Cycle {
    std::vector<RankCall> calls;  // Each waits for the rank of the next.
    std::vector<int> suspects;
    bool has_majority = false;  // Most ranks agree on the order, and the suspects are the others.
  };

  std::vector<std::vector<int>> mismatched;  // The suspects of each of Faults::mismatches.
  Deaths deaths;
  // The call waits for these ranks, which have not issued it and have no unfinished call.
  std::vector<AtCall> absent;
  // These ranks have issued the call, but have not started or finished it, although peers have.
  std::vector<AtCall> stalled;
  // The call needs these ranks, and the trace does not tell where they are.
  std::vector<AtCall> unknown;
  std::vector<int> without_dump;
  std::vector<Cycle> cycles;

  // These calls are stuck, but wait for no rank, and so have no suspect.
  std::vector<const StuckCall*> unexplained;
};

Causes find_causes(const Trace& trace, const Faults& faults, const StuckCallGraph& graph);

}  // namespace stretto::detail::trace
