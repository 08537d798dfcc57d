#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/settings.h"
#include "group/group_state.h"
#include "group/peer_monitor.h"
#include "sched/runtime.h"
#include "transport/shm/group_block.h"

namespace stretto::detail {

// This rank's GroupBlock and those of the group's other ranks on this host, through which they see
// each other's state. Ranks are group ranks.
//
// A rank pairs with a peer's block by writing that block's nonce into its own slot for the peer.
// The pairing is complete when every rank has paired with all the others. An address may be left
// over from an earlier group of the same name. Such a block has lost its nonce, or has ended, or is
// paired with this rank's earlier block (or else this rank could not have finished setting that
// group up), so it is passed over.
//
// A rank's memory is freed only when every peer has released it or is dead, so a slow peer can
// finish reading what a rank that has left had posted. A block whose pairing did not complete is
// never freed, because nobody knows who may still be reading it.
class ShmPeers final : public PeerMonitor {
 public:
  // Allocates this rank's block, and becomes one of the group's monitors.
  ShmPeers(Runtime& runtime, GroupState& group, const Settings& settings, bool takes_cuda);
  ~ShmPeers() override;
  ShmPeers(const ShmPeers&) = delete;
  ShmPeers& operator=(const ShmPeers&) = delete;

  const ShmPeer& operator[](int rank) const { return peers_[rank]; }
  GroupBlock& own() const { return *peers_[group_.rank()].block; }
  BlockAddress address() const { return address_; }

  // Memory in this rank's arena that lasts as long as any peer may use it.
  Offset allocate(std::size_t bytes, std::size_t committed_bytes);

  // From now on that process's death is noticed, even before the pairing.
  void set_process(int rank, std::shared_ptr<Process> process);
  // Does nothing if the block belongs to an earlier group.
  void try_pair(int rank, std::shared_ptr<Process> process, BlockAddress address);
  bool is_paired(int rank) const { return peers_[rank].block != nullptr; }
  // The ranks that this one has paired with, and that have yet to pair with it.
  std::vector<int> yet_to_pair_back() const;
  // The local ranks that this one has not paired with; failing that, those that have not yet paired
  // with everybody. The group's topology must be known.
  std::vector<int> poll_pairing();

  // Returns false, and does nothing, if this rank's vote is final. Each vote is written to new
  // memory, and then one store makes it the current one. So a reader never sees half a vote, even
  // if the rank dies while it writes.
  bool publish_vote(const Vote& vote);
  // The vote of a rank on this host, which stays readable after its death.
  Vote vote_of(int rank) override;

  PeerState state_of(int rank) override;
  std::optional<Failure> failure_of(int rank) override;
  std::future<PeerStatus> ask(int rank, std::string_view stream) override;
  PeerProcess process_of(int rank) override { return PeerProcess(peers_[rank].process); }
  void announce_failure(const Failure& failure) override;
  void announce_close() override;

 private:
  Runtime& runtime_;
  GroupState& group_;
  BlockAddress address_;
  std::vector<ShmPeer> peers_;
  bool pairing_is_complete_ = false;

  std::mutex mutex_;
  std::vector<Range> ranges_;
  std::mutex vote_mutex_;  // No vote is published after the rank has left the group.
};

}  // namespace stretto::detail
