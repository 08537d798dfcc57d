#pragma once

#include <vector>

#include "trace/doctor.h"

namespace stretto::detail::trace {

// A call that some ranks have entered, and that cannot finish because other ranks have not.
struct StuckCall {
  std::vector<RankCall> waiting = {};
  std::vector<int> absent = {};
  std::vector<int> unknown = {};  // These ranks' files are missing, or do not reach this call.

  Time since() const { return waiting[0].entry->issued; }
};

// The first fault among each channel's collectives, and all faults of sends and receives. Each list
// has the earliest first.
struct Faults {
  std::vector<Finding> mismatches;
  std::vector<StuckCall> stuck_calls;
};

Faults faults_in(const Trace& trace);

// "\n  rank 1 called from train.py:88 in step" for each site, where the trace has them.
std::string sites_of(std::span<const RankCall> calls);

}  // namespace stretto::detail::trace
