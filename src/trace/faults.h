#pragma once

#include "trace/doctor.h"

namespace stretto::detail::trace {

// A call that some ranks are in, and that cannot finish for want of others.
struct StuckCall {
  std::vector<RankCall> waiting = {};
  std::vector<int> absent = {};
  std::vector<int> unknown = {};  // Their files are missing, or do not reach that far.

  Time since() const { return waiting[0].entry->issued; }
};

// The first fault of each channel, and those of transfers. Each list has the earliest first.
struct Faults {
  std::vector<Finding> mismatches;
  std::vector<StuckCall> stuck_calls;
};

Faults faults_in(const Trace& trace);

}  // namespace stretto::detail::trace
