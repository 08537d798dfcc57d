#pragma once

#include <algorithm>
#include <chrono>

#include "base/clock.h"

namespace stretto::detail {

// Measures the time for which this process has been running, which is what counts towards a
// timeout. Its owner reads it several times a second, so a longer gap between two readings means
// that the process was suspended, and counts as kMaxGap only.
class Stopwatch {
 public:
  static constexpr Duration kMaxGap = std::chrono::milliseconds(250);

  explicit Stopwatch(Clock::time_point start = Clock::now()) : last_reading_(start) {}

  Duration elapsed(Clock::time_point now = Clock::now()) {
    elapsed_ += std::min<Duration>(now - last_reading_, kMaxGap);
    last_reading_ = now;
    return elapsed_;
  }

 private:
  Clock::time_point last_reading_;
  Duration elapsed_{};
};

}  // namespace stretto::detail
