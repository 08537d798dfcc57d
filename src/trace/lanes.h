#pragma once

// Lays a rank's calls out along a time axis, for Perfetto and for the report.

#include <cstddef>
#include <string>
#include <vector>

#include "trace/trace.h"

namespace stretto::detail::trace {

// A call as it is drawn. Calls of one stream that overlap in time lie in different rows.
struct Bar {
  const Entry* entry;
  std::size_t row;
  Interval time;
};

struct Lane {
  std::vector<std::string> rows;
  std::vector<Bar> bars;
};

// Takes the rank's last `max_calls` calls. A call that never ended lasts until `end`, unless it is
// only queued behind another such call, in whose row it then lies.
Lane lay_out(const Trace& trace, const RankTrace& rank, Time end, std::size_t max_calls);

const char* state_of(const Entry& entry);

}  // namespace stretto::detail::trace
