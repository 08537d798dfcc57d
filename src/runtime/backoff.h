#pragma once

#include <sched.h>

#include <chrono>
#include <cstdint>

#include "base/clock.h"
#include "base/system.h"

namespace stretto::detail {

// How often a sleeper looks for dead ranks, deadlines and Ctrl-C.
inline constexpr Duration kTick = std::chrono::milliseconds(25);

enum class Crowding : std::uint8_t {
  kRoomy,
  kCrowded,    // More ranks than CPUs: the awaited rank may need this one's CPU.
  kThrottled,  // More ranks than the CPU quota: every spin is paid for later.
};

// Polling pauses until `spin` has passed, then yields until `sleep`.
struct Patience {
  Duration spin;
  Duration sleep;

  // A caller has nothing better to do, and waking it takes tens of microseconds. But between
  // hosts the bytes move on the fabric's threads, which need its core.
  static constexpr Patience of_caller(Crowding crowding, bool spans_hosts) {
    using namespace std::chrono_literals;
    if (crowding == Crowding::kThrottled) return {5us, 5us};
    return {crowding == Crowding::kRoomy ? 20us : 0us, spans_hosts ? 20us : 2000us};
  }

  // The progress thread spins on a core that the program wants, for about one chunk's time.
  static constexpr Patience of_progress(Crowding crowding) {
    using namespace std::chrono_literals;
    return crowding == Crowding::kRoomy ? Patience{40us, 40us} : Patience{0us, 0us};
  }
};

// Polls for some microseconds at most, without reading the clock.
template <class Ready>
bool spin_briefly(Crowding crowding, Ready ready) {
  for (int spins = crowding == Crowding::kRoomy ? 256 : 16; !ready(); --spins) {
    if (spins == 0) return false;
    if (crowding == Crowding::kCrowded) {
      sched_yield();
    } else {
      cpu_relax();
    }
  }
  return true;
}

class Backoff {
 public:
  void restart(Clock::time_point now) { since_ = now; }

  // Waits a moment; false when it is time to sleep instead.
  bool pause(Clock::time_point now, Patience patience) const {
    if (now - since_ >= patience.sleep) return false;
    if (now - since_ < patience.spin) {
      cpu_relax();
    } else {
      sched_yield();
    }
    return true;
  }

 private:
  Clock::time_point since_;
};

}  // namespace stretto::detail
