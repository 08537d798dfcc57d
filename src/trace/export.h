#pragma once

#include <string>

#include "stretto/export.h"
#include "trace/trace.h"

namespace stretto::detail::trace {

// Perfetto's protobuf, for all ranks.
STRETTO_API std::string to_perfetto(const Trace& trace);
// Chakra's protobuf, and PARAM's "basic" JSON, for one rank.
STRETTO_API std::string to_chakra(const Trace& trace, int rank);
STRETTO_API std::string to_param(const Trace& trace, int rank);
// The JSON that the report's page draws.
STRETTO_API std::string to_timeline(const Trace& trace);

}  // namespace stretto::detail::trace
