#pragma once

#include "trace/trace.h"

namespace stretto::detail::trace {

struct Finding {
  std::string kind;        // mismatch, death, cycle, absence, error or straggler.
  std::vector<int> ranks;  // The suspects.
  std::string text;
};

// Why the job hung, died or is slow; the likeliest cause first.
STRETTO_API std::vector<Finding> diagnose(const Trace& trace);

// The rank that all others lost a tenth of their time to, if there is one.
std::optional<Finding> find_straggler(const Trace& trace);

}  // namespace stretto::detail::trace
