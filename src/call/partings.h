#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/numbers.h"

namespace stretto::detail {

// A hash of a rank and its Site::line. The sum of these over all ranks identifies which ranks made
// a call from which lines.
constexpr std::uint32_t line_term(int rank, std::uint16_t line) {
  return static_cast<std::uint32_t>(mix64(static_cast<std::uint64_t>(rank) << 16 | line));
}

// Ranks part at a collective that they make from different lines, after one that they made from the
// same line. That is legal. But it is also the only sign that one rank has made an extra call, if
// that call looks like the others' next one. This class chooses the partings of a channel that are
// worth remembering. A program may part in the same way in every step, so only the first time
// counts. All ranks see the same calls, and so make the same choice.
class PartingFilter {
 public:
  // Call it for each call whose ranks differ in their lines, with the sum of their line_terms.
  bool is_new_parting(std::uint64_t number, std::uint32_t lines) {
    const std::uint64_t previous = std::exchange(last_number_, number);
    if (previous != 0 && number <= previous + 1) return false;
    if (is_full() || std::ranges::count(seen_, lines) > 0) return false;
    seen_.push_back(lines);
    return true;
  }

  bool is_full() const { return seen_.size() == kMaxPartings; }

 private:
  static constexpr std::size_t kMaxPartings = 32;

  std::uint64_t last_number_ = 0;
  std::vector<std::uint32_t> seen_;
};

}  // namespace stretto::detail
