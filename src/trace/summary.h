#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>

#include "trace/trace.h"

namespace stretto::detail::trace {

// What one rank's calls add up to. Times are in seconds.
struct Totals {
  struct Sum {
    std::uint64_t calls = 0;
    double bytes = 0;
    double seconds = 0;

    void add(const Sum& other) {
      calls += other.calls;
      bytes += other.bytes;
      seconds += other.seconds;
    }
  };

  // The key is the operation, the channel, and the least n for which the bytes are at most 16^n.
  std::map<std::tuple<Op, std::uint32_t, int>, Sum> sums;
  bool timed = false;
  // These two divide the time during which some call was running. It is exposed while the program
  // waited or, on a GPU, while no kernel computed. The rest is hidden.
  double exposed = 0;
  double hidden = 0;
  std::uint64_t unfinished = 0;
};

Totals totals_of(const RankTrace& rank, Format format);

std::string summary_json(const Trace& trace, const std::map<int, Totals>& by_rank);

}  // namespace stretto::detail::trace
