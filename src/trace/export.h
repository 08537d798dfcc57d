#pragma once

#include <string>
#include <vector>

#include "stretto/export.h"
#include "trace/trace.h"

namespace stretto::detail::trace {

// Perfetto's protobuf, for all ranks.
STRETTO_API std::string to_perfetto(const Trace& trace);
// Chakra's protobuf, and PARAM's "basic" JSON, for one rank.
STRETTO_API std::string to_chakra(const Trace& trace, int rank);
STRETTO_API std::string to_param(const Trace& trace, int rank);
// The JSON that the report's page draws. `suspects` is sorted.
STRETTO_API std::string to_timeline(const Trace& trace, const std::vector<int>& suspects);
STRETTO_API std::string to_tables(const Trace& trace);

}  // namespace stretto::detail::trace
