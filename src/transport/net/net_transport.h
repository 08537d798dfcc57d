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

// One group's use of the Network: its messages to other hosts, and the state of its ranks there.
// Ranks are group ranks. Any thread may call it, and nothing waits.
class NetTransport final : public Transport, public PeerMonitor {
 public:
  // `addresses` has each rank's address in the network. `local_peers` answers requests for a
  // status or a vote. The new object becomes one of the group's monitors.
  NetTransport(Runtime& runtime, GroupState& group, PeerMonitor& local_peers,
               std::shared_ptr<Network> network, std::vector<int> addresses);
  ~NetTransport() override;
  NetTransport(const NetTransport&) = delete;
  NetTransport& operator=(const NetTransport&) = delete;

  const std::shared_ptr<Network>& network() const { return network_; }
  bool needs_engine_threads() const { return !network_->traits().is_polled; }
  int size() const { return group_.size(); }
  int address_of(int rank) const { return addresses_[rank]; }
  int rank_at(int address) const { return ranks_by_address_.at(address); }

  // The key of the next Call among a stream's collectives. Its `step` is the caller's to fill in.
  MatchKey next_collective(StreamId stream);
  // A borrowed buffer must stay as it is until the message has left, or `transfers` is reclaimed.
  void send(int to, MatchKey key, const NetBuffer& buffer,
            const std::shared_ptr<Transfers>& transfers, std::size_t offset = 0);
  // Whether `send` would keep a pointer into the program's memory after it has returned.
  bool would_lend(const NetBuffer& buffer) const {
    return buffer.is_borrowed() && buffer.bytes() > network_->traits().copied_bytes;
  }
  // Returns a copy if `would_lend` is true of the buffer, and else the buffer itself.
  NetBuffer copy_if_lent(const NetBuffer& buffer) const;

  // See Network::post.
  void post(int from, MatchKey key, Network::PostedBuffer buffer);
  void unpost(int from, MatchKey key);
  // Call it before awaiting a rank, so that its leaving or its death is noticed.
  void watch(int rank);
  // A message waits until it is taken, so none holds up another.
  std::optional<NetBuffer> take(int from, const MatchKey& key);
  // The oldest message on the channels kPacket and kDataPacket.
  std::optional<NetMessage> take_packet(int from);

  void send_site(int to, std::uint16_t index);
  SiteText site_of(int rank, std::uint16_t index);

  // Asks the rank for its vote, unless an earlier request is unanswered. Then it returns false.
  bool request_vote(int rank);
  Vote vote_of(int rank) override;

  bool reaches(int rank) const override { return !group_.is_local(rank); }
  std::unique_ptr<Link> open_link(int rank, const Tuning& tuning) override;
  void wake_on_packet(Sleepers who) override { network_->wake_on_change(who); }
  void reclaim_buffers() override { network_->reclaim(links_transfers_); }

  // Whether the rank has neither left the group nor lost its connection.
  bool is_active(int rank) const { return reported_state(rank) == PeerState::kActive; }
  PeerState state_of(int rank) override;
  std::future<PeerStatus> ask(int rank, std::string_view stream) override;
  PeerProcess process_of(int rank) override;
  void announce_failure(const Failure& failure) override;
  void announce_close() override;

 private:
  struct Peer {
    std::atomic<PeerState> state = PeerState::kActive;  // What it has said about this group.
    std::atomic<std::size_t> pending_sends = 0;
    std::atomic<bool> is_watched = false;
    std::atomic<bool> owes_vote = false;
    std::optional<Stopwatch> since_gone;  // Guarded by the mutex.
  };

  PeerState reported_state(int rank) const;
  void send_control(int to, MatchKey::Channel channel, std::string_view text,
                    std::uint64_t sequence = 0);
  void send_to_connected(MatchKey::Channel channel, std::string_view text);
  void receive(NetMessage message);
  // The payload of a kClose.
  std::string encode_last_vote();
  std::map<int, Vote> votes_to_tell();
  void take_votes(int from, std::map<int, Vote> votes);

  Runtime& runtime_;
  GroupState& group_;
  PeerMonitor& local_peers_;
  std::shared_ptr<Network> network_;
  std::vector<int> addresses_;
  std::map<int, int> ranks_by_address_;
  std::uint64_t group_key_;
  std::shared_ptr<std::vector<Peer>> peers_;  // A send may be reported after this object is gone.

  std::vector<std::shared_ptr<Transfers>> links_transfers_;  // The Matcher's mutex guards it.
  std::atomic<bool> has_announced_close_ = false;

  std::mutex mutex_;
  std::map<StreamId, std::uint64_t> collectives_;  // The Calls so far on each stream.
  std::map<std::pair<MatchKey, int>, NetBuffer> inbox_;
  std::map<int, std::deque<NetMessage>> packets_;
  std::map<std::pair<int, std::uint64_t>, SiteText> sites_;  // By rank and index.
  std::uint64_t status_requests_ = 0;
  std::map<std::uint64_t, std::promise<PeerStatus>> unanswered_;
  std::map<int, Vote> votes_;  // By rank.
};

}  // namespace stretto::detail
