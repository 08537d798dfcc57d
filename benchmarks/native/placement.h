#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <thread>

#include "team.h"

namespace bench {

// The host of a virtual machine may move an idle core from one cache to another, which changes
// every library's times severalfold. Timing a cache line's way between two ranks shows where they
// are.
class Placement {
 public:
  // WANTED_LINE is "LOW HIGH", in microseconds. Without it, any placement will do.
  explicit Placement(Team& team) : team_(team) {
    if (char* wanted = std::getenv("WANTED_LINE")) {
      low_ = std::strtod(wanted, &wanted);
      high_ = std::strtod(wanted, &wanted);
    }
  }

  double line_microseconds() {
    constexpr int kTrips = 200;
    auto* const lines = team_.scratch() + Team::kSlotBytes / 2;
    auto& own = *reinterpret_cast<std::atomic<std::uint64_t>*>(lines + 256 * team_.rank());
    auto& other = *reinterpret_cast<std::atomic<std::uint64_t>*>(lines + 256 * (1 - team_.rank()));
    double best = 1e9;
    for (int sample = 0; sample < 5; ++sample) {
      const auto start = std::chrono::steady_clock::now();
      for (int trip = 0; trip < kTrips; ++trip) {
        ++trips_;
        if (team_.rank() == 0) own.store(trips_, std::memory_order_release);
        while (other.load(std::memory_order_acquire) != trips_) {
        }
        if (team_.rank() == 1) own.store(trips_, std::memory_order_release);
      }
      const std::chrono::duration<double, std::micro> spent =
          std::chrono::steady_clock::now() - start;
      best = std::min(best, spent.count() / (2 * kTrips));
    }
    return team_.max(best);
  }

  // Lets the cores idle, so that the host may move them.
  static void nap() { std::this_thread::sleep_for(std::chrono::milliseconds(3)); }

  bool is_wanted() {
    if (high_ == 0) return true;
    const double line = line_microseconds();
    return line >= low_ && line < high_;
  }

  // False if the wanted placement does not come within a minute or so.
  bool await() {
    for (int naps = 0; naps < 15000; ++naps, nap()) {
      if (is_wanted()) return true;
    }
    return false;
  }

 private:
  Team& team_;
  double low_ = 0;
  double high_ = 0;
  std::uint64_t trips_ = 0;
};

}  // namespace bench
