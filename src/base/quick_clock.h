#pragma once

#include <cstdint>

#include "base/clock.h"

namespace stretto::detail {

// CLOCK_MONOTONIC for one thread, at half the cost. For some microseconds after each true reading
// it extrapolates from the time-stamp counter, at the rate that it has seen so far, so even a
// counter that jumps or drifts cannot put it out by more than that.
class QuickClock {
 public:
  std::int64_t nanoseconds() {
#if defined(__x86_64__)
    const std::uint64_t ticks = __builtin_ia32_rdtsc();
    if (ticks - last_.ticks < trusted_ticks_) {
      return last_.nanoseconds + static_cast<std::int64_t>((ticks - last_.ticks) * rate_ >> 32);
    }
    last_ = {ticks, time_on(CLOCK_MONOTONIC).count()};
    if (first_.nanoseconds == 0) first_ = last_;
    if (last_.nanoseconds - first_.nanoseconds > 10'000'000) {
      const double rate = static_cast<double>(last_.nanoseconds - first_.nanoseconds) /
                          static_cast<double>(ticks - first_.ticks);
      trusted_ticks_ = rate > 0.1 && rate < 2 ? 1 << 14 : 0;
      if (trusted_ticks_ != 0) rate_ = static_cast<std::uint64_t>(rate * 0x1p32);
    }
    return last_.nanoseconds;
#else
    return time_on(CLOCK_MONOTONIC).count();
#endif
  }

 private:
  struct Reading {
    std::uint64_t ticks = 0;
    std::int64_t nanoseconds = 0;
  };

  Reading first_;
  Reading last_;
  std::uint64_t trusted_ticks_ = 0;
  std::uint64_t rate_ = 0;  // Nanoseconds for 2^32 ticks.
};

}  // namespace stretto::detail
