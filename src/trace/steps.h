#pragma once

#include <vector>

#include "trace/trace.h"

namespace stretto::detail::trace {

// The training steps of a job, taken from the lowest rank that shows any. The steady steps are
// those after the warm-up.
struct Steps {
  // From the start of the first steady step to the end of the last. Without steps it is empty.
  Interval steady() const;

  std::vector<Interval> all = {};
  // The first step of a run allocates and compiles, but a profiler skips that one itself.
  std::size_t first_steady = 0;
  bool are_inferred = false;  // The trace marks no steps, so they were found in its calls.
};

Steps steps_of(const Trace& trace);

}  // namespace stretto::detail::trace
