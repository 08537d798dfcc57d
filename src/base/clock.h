#pragma once

#include <chrono>
#include <ctime>

namespace stretto::detail {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

// Longer than any wait, and still safe to add to a time point.
inline constexpr Duration kForever = std::chrono::hours(24 * 365 * 100);

// How often a sleeping thread looks for dead ranks, deadlines and Ctrl-C.
inline constexpr Duration kTick = std::chrono::milliseconds(25);

// How long work in flight may stand still when its group is closed.
inline constexpr Duration kClosingGrace = std::chrono::seconds(1);

// Zero, and anything too long to count in nanoseconds, mean no limit.
constexpr Duration limit_from(std::chrono::milliseconds limit) {
  const bool none =
      limit.count() <= 0 || limit > std::chrono::duration_cast<std::chrono::milliseconds>(kForever);
  return none ? kForever : Duration(limit);
}

// Returns zero if the clock cannot be read.
inline Duration time_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

}  // namespace stretto::detail
