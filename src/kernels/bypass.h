#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace stretto::detail {

// Copies with non-temporal stores on x86-64, and with ordinary ones elsewhere. They are ordered
// before every later store.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);

// Chooses between ordinary and non-temporal stores for a series of similar copies, by timing both.
//
// An ordinary store to a cache line that another core has read must first take the line back. If
// the two cores share no cache, that costs more than writing to memory, and otherwise less. The
// topology does not tell which case holds: ranks may not be pinned, and a virtual machine's cores
// move.
class Bypass {
 public:
  // Whether the next copy should use non-temporal stores. Now and then it picks the slower kind, to
  // time that again. It does so more often at first, when page faults distort the times.
  bool wanted() const {
    const bool trial = copies_ % kTrialPeriod == 0 || std::has_single_bit(copies_);
    return (cost_[1] * kMargin < cost_[0]) != trial;
  }

  // Noise only ever adds time, so an estimate falls at once and rises slowly.
  void learn(bool bypassed, double seconds_per_byte) {
    double& cost = cost_.at(bypassed ? 1 : 0);
    cost = seconds_per_byte < cost * kRise ? seconds_per_byte : cost * kRise;
    ++copies_;
  }

 private:
  static constexpr double kMargin = 1.1;
  static constexpr double kRise = 1.25;
  static constexpr std::uint32_t kTrialPeriod = 64;

  // The estimated seconds per byte, with ordinary and with non-temporal stores.
  std::array<double, 2> cost_ = {1, 1};
  std::uint32_t copies_ = 0;
};

}  // namespace stretto::detail
