#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/stopwatch.h"
#include "group/group_state.h"
#include "sched/runtime.h"
#include "transport/net/network.h"
#include "transport/transport.h"

namespace stretto::detail {

// Counts messages on their way out of this process.
struct SendCounter {
  std::atomic<std::size_t> pending = 0;
  std::atomic<std::size_t> pending_bytes = 0;
  std::atomic<std::uint64_t> succeeded = 0;
};

// One group's use of the Network: its messages to other hosts, and the state of its ranks there.
// Ranks are group ranks. Any thread may call it, and nothing waits.
class NetTransport final : public Transport, public PeerMonitor {
 public:
  // `addresses` has each rank's address in the network. `local_peers` answers status requests. It
  // becomes one of the group's monitors.
  NetTransport(Runtime& runtime, GroupState& group, PeerMonitor& local_peers,
               std::shared_ptr<Network> network, std::vector<int> addresses);
  ~NetTransport() override;
  NetTransport(const NetTransport&) = delete;
  NetTransport& operator=(const NetTransport&) = delete;

  const std::shared_ptr<Network>& network() const { return network_; }
  int address_of(int rank) const { return addresses_[rank]; }

  // The key of the next Call among a stream's collectives. Its `step` is the caller's to fill in.
  MatchKey next_collective(StreamId stream);
  void send(int to, MatchKey key, const NetBuffer& buffer,
            const std::shared_ptr<SendCounter>& counter);
  // A message waits until it is taken, so none holds up another.
  std::optional<NetBuffer> take(int from, const MatchKey& key);
  // The oldest message on the channel kPacket.
  std::optional<NetBuffer> take_packet(int from);

  bool reaches(int rank) const override { return !group_.is_local(rank); }
  std::unique_ptr<Link> open_link(int rank, const Tuning& tuning) override;
  void wake_on_packet(Sleepers who) override { network_->wake_on_change(who); }

  // Whether the rank has neither left the group nor lost its connection.
  bool is_active(int rank) const { return reported_state(rank) == PeerState::kActive; }
  PeerState state_of(int rank) override;
  std::future<PeerStatus> ask(int rank, std::string_view stream) override;
  void announce_failure(const Failure& failure) override;
  void announce_close() override;

 private:
  struct Peer {
    std::atomic<PeerState> state = PeerState::kActive;  // What it has said about this group.
    std::atomic<std::size_t> pending_sends = 0;
    std::optional<Stopwatch> since_gone;  // Guarded by the mutex.
  };

  PeerState reported_state(int rank) const;
  void send_control(int to, MatchKey::Channel channel, std::string_view text,
                    std::uint64_t sequence = 0);
  void send_to_other_hosts(MatchKey::Channel channel, std::string_view text);
  void receive(NetMessage message);

  Runtime& runtime_;
  GroupState& group_;
  PeerMonitor& local_peers_;
  std::shared_ptr<Network> network_;
  std::vector<int> addresses_;
  std::map<int, int> ranks_by_address_;
  std::uint64_t group_key_;
  std::shared_ptr<std::vector<Peer>> peers_;  // A send may be reported after this object is gone.

  std::mutex mutex_;
  std::map<StreamId, std::uint64_t> collectives_;  // The Calls so far on each stream.
  std::map<std::pair<MatchKey, int>, NetBuffer> inbox_;
  std::map<int, std::deque<NetBuffer>> packets_;
  std::uint64_t status_requests_ = 0;
  std::map<std::uint64_t, std::promise<PeerStatus>> unanswered_;
};

}  // namespace stretto::detail
