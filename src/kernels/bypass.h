#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace stretto::detail {

// Copies with stores that go to memory and leave the caches alone, where the CPU has them. They are
// ordered before every later store.
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);

// Chooses between ordinary and non-temporal stores for a series of similar copies, by timing both.
//
// To overwrite a line that a core behind another cache has read, an ordinary store must first take
// it back, which costs more than writing to memory does. Behind one cache it costs less. No table
// can say which holds: ranks may not be pinned, and a virtual machine's cores move.
class Bypass {
 public:
  // Now and then it tries the slower way again; more often at first, when pages are still faulted.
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

  std::array<double, 2> cost_ = {1, 1};
  std::uint32_t copies_ = 0;
};

}  // namespace stretto::detail
