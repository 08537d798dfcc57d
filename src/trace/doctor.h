#pragma once

#include <optional>
#include <string>
#include <vector>

#include "stretto/export.h"
#include "trace/trace.h"

namespace stretto::detail::trace {

struct Finding {
  std::string kind;        // mismatch, death, cycle, absence, error or straggler.
  std::vector<int> ranks;  // The suspects.
  std::string text;
};

// Says why the job hung, died or is slow. The likeliest cause comes first.
STRETTO_API std::vector<Finding> diagnose(const Trace& trace);

// Finds a rank that cost every other rank at least a tenth of the recorded time, if there is one.
std::optional<Finding> find_straggler(const Trace& trace);

}  // namespace stretto::detail::trace
