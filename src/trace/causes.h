#pragma once

#include <vector>

#include "trace/deaths.h"
#include "trace/faults.h"
#include "trace/stuck_calls.h"

namespace stretto::detail::trace {

// The ends of all chains of waiting. A rank is in at most one of the lists of suspects, except that
// a dead rank may also be absent.
struct Causes {
  // Ranks, and a call that shows their fault.
  struct AtCall {
    const StuckCall* call;
    std::vector<int> ranks;
  };

  struct Ring {
    std::vector<RankCall> calls;  // Each waits for the rank of the next.
    std::vector<int> suspects;
    bool has_majority = false;  // Most ranks agree on the order, and the suspects are the others.
  };

  std::vector<std::vector<int>> mismatched;  // The suspects of each of Faults::mismatches.
  Deaths deaths;
  std::vector<AtCall> absent;  // The call awaits them, and they have no unfinished call.
  std::vector<AtCall>
      stalled;  // They have issued the call, but their peers have got further in it.
  std::vector<AtCall> unknown;  // The call needs them, and the trace does not tell where they are.
  std::vector<int> without_dump;
  std::vector<Ring> rings;

  std::vector<const StuckCall*> unexplained;  // They wait for no rank, and have no suspect.
};

Causes find_causes(const Trace& trace, const Faults& faults, const StuckCalls& graph);

}  // namespace stretto::detail::trace
