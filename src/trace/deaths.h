#pragma once

#include <vector>

#include "trace/faults.h"

namespace stretto::detail::trace {

// The ranks of a record that ended badly, and not because of another rank. Each list is sorted.
struct Deaths {
  std::vector<int> raised;  // These exited with an error of their own.
  std::vector<int> killed;
  // When one rank fails, a launcher kills the others too. These are no suspects.
  std::vector<int> killed_by_launcher;
};

Deaths deaths_in(const Trace& trace, const Faults& faults);

}  // namespace stretto::detail::trace
