#pragma once

#include <sched.h>

#include <chrono>
#include <cstdint>

#include "base/clock.h"
#include "base/system.h"

namespace stretto::detail {

enum class Oversubscription : std::uint8_t {
  kNone,
  kCpus,   // More ranks than CPUs: the awaited rank may need this one's CPU.
  kQuota,  // More ranks than the CPU quota: spinning uses the quota up.
};

// A poller spins until `spin` has passed, then yields its CPU until `sleep` has passed, and then
// sleeps.
struct SpinPolicy {
  Duration spin;
  Duration sleep;

  // A caller has nothing better to do, and waking it takes tens of microseconds. But with
  // Gloo or MPI the bytes move on the engine's threads, which need its core, so it yields at once.
  static constexpr SpinPolicy of_caller(Oversubscription oversubscription,
                                        bool needs_engine_threads) {
    using namespace std::chrono_literals;
    if (oversubscription == Oversubscription::kQuota) return {5us, 5us};
    if (needs_engine_threads) return {0us, 500us};
    return {oversubscription == Oversubscription::kNone ? 20us : 0us, 2000us};
  }

  // The progress thread takes a core from the program, so it spins only for about as long as one
  // chunk takes.
  static constexpr SpinPolicy of_progress(Oversubscription oversubscription) {
    using namespace std::chrono_literals;
    return oversubscription == Oversubscription::kNone ? SpinPolicy{40us, 40us}
                                                       : SpinPolicy{0us, 0us};
  }
};

// Polls for some microseconds at most, without reading the clock.
template <class Ready>
bool spin_briefly(Oversubscription oversubscription, Ready ready) {
  for (int spins = oversubscription == Oversubscription::kNone ? 256 : 16; !ready(); --spins) {
    if (spins == 0) return false;
    if (oversubscription == Oversubscription::kCpus) {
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

  // Waits a moment. Returns false when it is time to sleep instead.
  bool pause(Clock::time_point now, SpinPolicy policy) const {
    if (now - since_ >= policy.sleep) return false;
    if (now - since_ < policy.spin) {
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
