#pragma once

#include <cstdint>

#include "base/numbers.h"

namespace stretto::detail::pipeline {

// Unlike the standard's distributions, it draws the same numbers with every compiler and library,
// so that all ranks find the same schedule.
class SeededRandom {
 public:
  int below(int bound) { return static_cast<int>(mix64(++draws_) % bound); }
  double fraction() { return below(1 << 20) / static_cast<double>(1 << 20); }

 private:
  std::uint64_t draws_ = 0;
};

}  // namespace stretto::detail::pipeline
