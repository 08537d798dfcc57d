#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>

#include "trace/trace.h"

namespace stretto::detail::trace {

// What one rank's calls add up to. Times are in seconds.
struct Totals {
  struct Sum {
    std::uint64_t calls = 0;
    double bytes = 0;
    double seconds = 0;  // From each call's start to its end, so overlapping calls count twice.
    double exposed = 0;  // See Stretch for these two.
    double hidden = 0;

    void add(const Sum& other);
  };

  void add(const Totals& other);

  // The key is the operation's index in Op, the channel, and the size class.
  std::map<std::tuple<int, std::uint32_t, int>, Sum> sums;
  bool timed = false;
  std::uint64_t unfinished = 0;
};

// The least n from 1 on for which the call has at most 16^n bytes.
int size_class_of(const Entry& entry);
constexpr std::int64_t most_bytes_of(int size_class) { return std::int64_t{1} << 4 * size_class; }

Totals totals_of(const RankTrace& rank);

std::string summary_json(const Trace& trace, const std::map<int, Totals>& by_rank);

}  // namespace stretto::detail::trace
