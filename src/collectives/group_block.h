#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "collectives/tuning.h"
#include "sched/status_page.h"
#include "shm/doorbell.h"
#include "shm/endpoint.h"
#include "shm/published.h"

namespace stretto::detail {

inline constexpr int kMaxRanks = 4096;

struct Cause {
  std::uint64_t kind = 0;
  Message message;
};

// A rank's part of a group, in its own arena. A PeerSlot for each rank follows it.
struct GroupBlock {
  struct PeerSlot {
    std::atomic<std::uint64_t> nonce = 0;  // Of that rank's block, once the owner has found it.
    std::atomic<Offset> pipe = 0;          // Written by that rank: its pipe to the owner.
    std::atomic<bool> released = false;    // Written by that rank: it is done with this memory.
  };

  static std::size_t bytes_for(int size) { return sizeof(GroupBlock) + size * sizeof(PeerSlot); }
  PeerSlot& slot(int rank) { return reinterpret_cast<PeerSlot*>(this + 1)[rank]; }

  std::atomic<std::uint64_t> nonce = 0;
  std::atomic<bool> found_all = false;      // The owner has paired with every rank.
  std::atomic<std::uint64_t> disputed = 0;  // The nonce of a block that expects another size.
  std::uint64_t id = 0;                     // The first rank's is the group's.
  RankResources resources;
  bool loose_dtypes = false;
  std::atomic<Offset> channels = 0;  // The newest, which leads to the others.

  // One more than a rank that has failed the group and published its cause.
  alignas(kFalseSharingBytes) std::atomic<int> alarm = 0;
  std::atomic<bool> ended = false;  // The owner has left or failed.
  alignas(kFalseSharingBytes) WakeRequest mail;
  alignas(kFalseSharingBytes) Published<Cause> cause;
};

struct Member {
  std::shared_ptr<Process> process;
  GroupBlock* block = nullptr;
};

}  // namespace stretto::detail
