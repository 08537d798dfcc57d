#pragma once

#include <vector>

#include "trace/causes.h"
#include "trace/doctor.h"

namespace stretto::detail::trace {

// Puts the evidence for each cause into words. Every suspect is in the ranks of some finding, and
// where there are too many causes to describe, the text counts the rest.
std::vector<Finding> findings_for(const Trace& trace, const Faults& faults, const Causes& causes);

}  // namespace stretto::detail::trace
