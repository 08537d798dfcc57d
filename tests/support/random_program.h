#pragma once

#include <cstdint>

#include "support/ranks.h"

namespace stretto::test {

struct RandomProgram {
  std::uint64_t seed = 0;
  std::uint64_t calls = 0;
  bool subgroups = true;
  // One call in this many is preceded by a sleep that is long enough for the peers to sleep too.
  int long_delay_odds = 300;
};

// All ranks draw the same operations, sizes, dtypes, groups and streams from the seed. Each draws
// for itself whether to block, to work in place, to use shared memory and to dawdle. Every result
// is compared with a sequential model; a wrong one throws std::logic_error.
void run_random_program(Rank& rank, const RandomProgram& program);

}  // namespace stretto::test
