#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/system.h"
#include "bootstrap/peer_address.h"
#include "bootstrap/remote_watch.h"
#include "group/group_state.h"
#include "sched/runtime.h"
#include "stretto/store.h"
#include "transport/shm/shm_peers.h"

namespace stretto::detail {

// Exchanges the ranks' addresses through a Store, and carries the news of a failed set-up to the
// ranks that nothing else reaches yet.
//
// A store keeps what earlier groups and runs wrote, so an address counts only once it is known to
// be current. For a rank on this host, pairing with its block proves that. For the other hosts,
// each rank adds to its address the hash of the nonces in all the addresses that it has read. That
// set includes the rank's own new nonce, so a peer that confirms the same hash has read it, and is
// alive in this set-up. For the same reason a failure is written under each receiver's own nonce.
class StoreExchange final : public PeerMonitor {
 public:
  StoreExchange(Store& store, GroupState& group, RemoteWatch::OwnAddress own_network_address);

  // Blocks until every rank's address is current and `local` has paired with those on this host.
  Topology exchange(Runtime& runtime, ShmPeers& local, PeerAddress own);

  // These three are for after `exchange`. The key is new, and the same on all ranks.
  const std::string& own_interface() const { return remote_watch_.own_interface(); }
  std::string key() const;
  std::vector<std::string> all_gather(Runtime& runtime, const std::string& own);

  // After this rank has failed by itself: goes on telling the ranks that arrive, for a few seconds.
  void tell_late_ranks(const Failure& failure) noexcept;

  PeerState state_of(int rank) override;
  // A failure comes under this rank's nonce, so `rank` makes no difference.
  std::optional<Failure> failure_of(int rank) override;
  std::future<PeerStatus> ask(int rank, std::string_view stream) override;
  void announce_failure(const Failure& failure) override;

 private:
  struct Peer {
    std::optional<PeerAddress> address;  // The last one read.
    bool is_remote = false;
    bool unreachable = false;
  };

  std::string address_key(int rank) const;
  void publish();
  bool is_known(int rank) const;
  void read_unknown_addresses(Runtime& runtime, ShmPeers& local);
  std::optional<int> next_remote_rank() const;
  bool watch(int rank);
  bool is_watched(int rank);
  bool has_confirmed(int rank) const;
  std::vector<int> poll_confirmations(Runtime& runtime, ShmPeers& local);
  void read_address(Runtime& runtime, ShmPeers& local, int rank);
  bool peer_is_also_stuck(std::uint64_t peer_nonce);
  void poll_failure();
  void tell(int rank, const Failure& failure);

  Store& store_;
  GroupState& group_;
  PeerAddress own_;
  std::vector<Peer> peers_;
  const ShmPeers* local_ = nullptr;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_full_read_ = start_;
  RemoteWatch remote_watch_;
  int all_gathers_ = 0;
  int failed_attempts_;
  std::uint64_t failure_id_ = random_id();
  bool was_told_ = false;
};

}  // namespace stretto::detail
