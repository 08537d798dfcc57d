#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "base/text.h"
#include "group/peer_monitor.h"
#include "shm/doorbell.h"
#include "shm/endpoint.h"
#include "shm/published.h"
#include "transport/tuning.h"

namespace stretto::detail {

inline constexpr int kMaxRanks = 4096;

// A rank's part of a group, in its own arena. A PeerSlot for each rank of the group follows it.
struct GroupBlock {
  struct PeerSlot {
    // Written by the owner: the nonce of the peer's block, once the owner has paired with it.
    std::atomic<std::uint64_t> nonce = 0;
    // Written by the peer: where its ring to the owner is, and that it is done with this memory.
    std::atomic<Offset> ring = 0;
    std::atomic<bool> released = false;
  };

  static std::size_t bytes_for(int size) { return sizeof(GroupBlock) + size * sizeof(PeerSlot); }
  PeerSlot& slot(int rank) { return reinterpret_cast<PeerSlot*>(this + 1)[rank]; }

  std::atomic<std::uint64_t> nonce = 0;
  std::atomic<bool> paired_with_all = false;
  std::uint64_t proposed_id = 0;  // The group takes its first rank's.
  RankResources resources;
  bool loose_dtypes = false;
  bool takes_cuda = false;
  std::atomic<Offset> channels = 0;  // The newest ChannelBlock, which leads to the others.
  std::atomic<Offset> vote = 0;      // See ShmPeers::publish_vote.

  // See GroupState::share_error_flag.
  alignas(kFalseSharingBytes) std::atomic<int> error_flag = 0;
  std::atomic<PeerState> state = PeerState::kActive;  // Or else kFailed or kLeftGroup.
  alignas(kFalseSharingBytes) WakeRequest wake_on_packet;
  alignas(kFalseSharingBytes) Published<Text<kMaxRanks + 11 * kKiB>> failure;  // Failure::encode
};

// Where a rank's GroupBlock is, or once was: a store keeps what earlier groups and runs wrote.
struct BlockAddress {
  std::uint64_t nonce = 0;
  Offset offset = 0;
};

// A rank on this host.
struct ShmPeer {
  PeerState state() const {
    const ExitState process_state = process->exit_state();
    return peer_state(process_state, block != nullptr ? block->state.load() : PeerState::kActive);
  }
  bool is_active() const { return state() == PeerState::kActive; }

  std::shared_ptr<Process> process;
  GroupBlock* block = nullptr;  // Null until this rank has paired with it.
};

}  // namespace stretto::detail
