#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "base/machine.h"
#include "base/numbers.h"
#include "sched/backoff.h"

namespace stretto::detail {

// The CPUs and threads that a rank may use.
struct RankResources {
  Machine machine;
  int threads = 1;
  bool allows_cross_memory = true;
  KnownCrossovers crossovers = {};
};

// Every threshold, in bytes where it is a size. A group's ranks on one host derive the same table.
struct Tuning {
  Oversubscription oversubscription = Oversubscription::kNone;
  int cores = 1;  // A rank's share of the host. It borrows no more threads than that.

  // Collectives on one host.
  std::size_t chunk = 0;          // What a rank stages in one round.
  std::size_t smallest_cell = 0;  // The least that it stages for a peer, if the buffer has room.
  std::size_t buffer = 0;         // The size of each of a channel's two staging buffers.
  // A message with one sender or one receiver is cut into steps of at least this size, so that both
  // ends copy at the same time.
  std::size_t smallest_step = 0;
  // What a round moves when nothing is staged. It bounds the time that one round takes.
  std::size_t long_step = 0;
  std::size_t one_shot = 0;   // The largest all-reduce in which every rank sums everything.
  std::size_t zero_copy = 0;  // The smallest segment that peers read from the user's buffer.
  // The smallest segment that peers read from there through the kernel.
  std::size_t cross_memory = Crossovers::kNever;
  std::size_t l2 = 0;        // The smallest L2 cache among the ranks.
  std::size_t cached = 0;    // The most data, over all ranks, that is likely to be cached.
  std::size_t uncached = 0;  // The least data that is likely not to be cached.
  std::size_t grain = 0;     // The least work for which a thread is borrowed.

  // Sends and receives.
  std::size_t ring = 0;   // The size of the ring from one sender to one receiver.
  std::size_t eager = 0;  // The largest message that enters a ring before its receive is posted.
  std::size_t unexpected = 16 * kMiB;  // What all peers together may send before it is received.

  // Between hosts. These are constants, since hosts may differ.
  std::size_t summary = 16 * kKiB;  // The handshake carries all ranks' inputs if they fit in this.
  std::size_t pair_summary = 136 * kKiB;  // The same for two ranks, who need not gather on a host.
  std::size_t bundled = 4 * kKiB;         // The largest segment that shares a message with others.
  // The smallest chunk between two hosts. With more hosts, a chunk may be down to 1/16 of it.
  std::size_t min_chunk = 64 * kKiB;
  std::size_t max_chunk = 256 * kKiB;  // The largest chunk. The set-up asks the engine for it.
  std::size_t in_flight = 16 * kMiB;   // With many hosts, chunks shrink to keep within this.
  // What a call or a link may have queued in the engine. A failed call must wait until it has left.
  std::size_t unsent = 4 * kMiB;
  std::size_t early = 128 * kKiB;  // What a call may copy, to send it before its handshake.
  std::size_t fused = 4 * kMiB;    // The most that coalesced calls pack into one.
  int direct_hosts = 8;  // Up to this many hosts, an all-reduce sends from each to every other.

  // Takes the resources of the group's ranks on this host. It gives the thresholds that follow from
  // the topology, and `apply` then sets those that are measured.
  static Tuning derive(std::span<const RankResources> ranks);

  void apply(const Crossovers& measured, std::size_t size);

  // The size of a cell (see Channel) when a rank stages this many in each round.
  std::size_t cell(std::size_t cells) const;
  // How much of a one-way message to move at a time, at most `limit`.
  std::size_t step(std::size_t message_bytes, std::size_t limit) const {
    return std::min(limit, std::max(smallest_step, round_up(message_bytes / 4, kCacheLineBytes)));
  }
};

}  // namespace stretto::detail
