#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "base/machine.h"
#include "base/numbers.h"
#include "sched/backoff.h"

namespace stretto::detail {

// What a rank has to work with.
struct RankResources {
  Machine machine;
  int threads = 1;
};

// Every threshold, in bytes where it is a size. All ranks of a group derive the same table.
struct Tuning {
  Oversubscription oversubscription = Oversubscription::kNone;
  int cores = 1;  // A rank's share of the host. It borrows no more threads than that.

  std::size_t chunk = 0;          // What a rank stages in one round.
  std::size_t smallest_cell = 0;  // A peer's share of a chunk, unless that overfills the buffer.
  std::size_t buffer = 0;         // Each of a channel's two staging buffers.
  std::size_t smallest_step = 0;  // Of a one-way message, which is cut up so that both ends work.
  std::size_t long_step = 0;      // Of work that needs no buffer. It bounds how long others wait.
  std::size_t one_shot = 0;       // The largest all-reduce in which every rank sums everything.
  std::size_t zero_copy = 0;      // The smallest segment that is worth reading where it lies.
  std::size_t cached = 0;         // The most data, over all ranks, that is likely to be cached.
  std::size_t uncached = 0;       // The least that is likely not to be.
  std::size_t grain = 0;          // The least work for which a thread is borrowed.

  std::size_t ring = 0;   // From one sender to one receiver.
  std::size_t eager = 0;  // The largest message that is sent before its receive is posted.

  // Between hosts. These are constants, since hosts may differ.
  std::size_t summary = 16 * kKiB;     // The inputs that travel with the check of a call, in all.
  std::size_t bundled = 4 * kKiB;      // The largest segment that shares a message with others.
  std::size_t min_chunk = 64 * kKiB;   // Also the largest send that is not asked for.
  std::size_t max_chunk = 256 * kKiB;  // It fits in a frame.
  std::size_t in_flight = 32 * kMiB;   // With many hosts, chunks shrink to keep within this.

  static Tuning derive(std::span<const RankResources> ranks);

  // A peer's share of a round in which a rank stages `cells` of them.
  std::size_t cell(std::size_t cells) const;
  // How much of a one-way message to move at a time, at most `limit`.
  std::size_t step(std::size_t message_bytes, std::size_t limit) const {
    return std::min(limit, std::max(smallest_step, round_up(message_bytes / 4, kCacheLineBytes)));
  }
};

}  // namespace stretto::detail
