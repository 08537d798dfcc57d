#pragma once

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

  // By operation, channel, and the power of 16 that the size is at most.
  std::map<std::tuple<Op, std::uint32_t, int>, Sum> sums;
  bool timed = false;
  // Of the time in which some call was under way: when the program waited or no GPU kernel
  // computed, and the rest.
  double exposed = 0;
  double hidden = 0;
  std::uint64_t unfinished = 0;
};

Totals totals_of(const RankTrace& rank, Format format);

std::string summary_json(const Trace& trace, const std::map<int, Totals>& by_rank);

}  // namespace stretto::detail::trace
