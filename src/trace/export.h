#pragma once

#include "trace/trace.h"

namespace stretto::detail::trace {

// Perfetto's protobuf, for all ranks.
STRETTO_API std::string to_perfetto(const Trace& trace);
// Chakra's protobuf, and PARAM's "basic" JSON, for one rank.
STRETTO_API std::string to_chakra(const Trace& trace, int rank);
STRETTO_API std::string to_param(const Trace& trace, int rank);
// The JSON that the report's page draws.
STRETTO_API std::string to_timeline(const Trace& trace);

// A call's place in a picture. Calls of one stream that overlap lie in different lanes.
struct Bar {
  const Entry* entry;
  std::size_t row;
  Interval time;
};

struct Layout {
  std::vector<std::string> rows;
  std::vector<Bar> bars;
};

// Of the last `most` calls. One that never ended lasts until `end`.
Layout lay_out(const Trace& trace, const RankTrace& rank, Time end, std::size_t most);

// A rank's issues and waits, in order.
struct Moment {
  Time time;
  bool is_wait;
  std::size_t call;
};
std::vector<Moment> moments_of(const std::deque<Entry>& calls);

}  // namespace stretto::detail::trace
