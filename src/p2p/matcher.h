#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "call/call.h"
#include "kernels/bypass.h"
#include "sched/state_machine.h"
#include "transport/shm/shm_transport.h"
#include "transport/transport.h"

namespace stretto::detail {

// A send or a receive that has started. The Matcher's mutex guards it.
struct P2pRequest {
  bool is_send() const { return call->signature.op == Op::kSend; }

  const Call* call = nullptr;
  std::uint64_t number = 0;  // Counts this rank's sends and receives in the group, from 1.
  int peer = 0;              // It is kAnySource until such a receive has matched.
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t moved = 0;
  std::uint64_t last_packet = 0;  // For a send: its last packet's number on the link.
  std::uint64_t send_id = 0;      // For a receive by rendezvous: the number of the send.
  const std::byte* zero_copy_source = nullptr;  // For a receive: the sender's own buffer.
  bool done = false;
};

// Matches a group's sends with its receives, by peer and tag, first in first out, over any
// Transport. Any thread may call it.
//
// A small message is sent eagerly, and kept as an unexpected message if no receive is posted for
// it. A large one goes by rendezvous: it is only announced (RTS), and moves when its receive has
// been posted (CTS). A rank reads all packets from a peer whenever it has any request with that
// peer, so a message that nobody wants yet holds up no other.
//
// Credits bound the memory of unexpected messages. An eager message costs its sender credits, which
// the receiver returns once the message has matched. A sender without enough uses the rendezvous,
// which keeps the data in its own buffer. The announcement still goes out, so a later message with
// another tag can overtake.
//
// A request whose peer is gone simply makes no more progress. The Supervisor then reports that.
class Matcher {
 public:
  // A rank's packets go through the first transport that reaches it. `host` is the one that has
  // this host's thresholds and kernels.
  Matcher(ShmTransport& host, std::vector<Transport*> transports);

  Runtime& runtime() const { return runtime_; }
  GroupState& group() const { return group_; }

  // Does a blocking send or receive of one packet without a request, if nothing stands in its way
  // and a short spin is enough. Otherwise it returns false, and has done nothing.
  bool try_at_once(const Call& call);

  // Starts the request the first time, and moves all that is pending with its peer.
  Progress advance(P2pRequest& request);
  void wake_on_change(Sleepers who) const;

  // Parks the request's task, unless that is needed to poll for the other parked ones.
  void park(P2pRequest& request, Task& task);

  // A copy of the request as it is now.
  P2pRequest read(const P2pRequest& request);

  // For when the group has failed: once this returns, no request is touched any more.
  void stop();

  // `group "dp", point-to-point call 3`.
  std::string where(const P2pRequest& request) const;
  // Call it when the group has been renamed.
  void relabel() { label_ = group_.record_label(); }

 private:
  // The payload of an RTS.
  struct Rendezvous {
    std::uint64_t send_id = 0;
    std::uint64_t handle = 0;  // From Link::expose, for kRtsZeroCopy.
  };

  // The announcement of a message. It is kept, with any data, if it comes before its receive.
  struct Announcement {
    int peer = 0;
    PacketHeader header;
    Rendezvous rendezvous = {};
    std::uint64_t arrival = 0;  // Orders the unexpected messages of different peers.
    std::vector<std::byte> data = {};
  };

  struct Peer {
    std::unique_ptr<Link> link;
    int pending = 0;  // The unfinished requests with this peer.
    std::uint64_t packets_sent = 0;
    std::size_t credit_window = 0;
    std::size_t credits = 0;       // What this rank may still send eagerly.
    std::size_t credits_owed = 0;  // What it has received and not yet returned.

    // A send goes through these four in order, and skips those that it does not need. An eager one
    // stays in `unannounced` until its last fragment has been sent.
    std::deque<P2pRequest*> unannounced;
    std::map<std::uint64_t, P2pRequest*> awaiting_reply;  // By number.
    std::deque<P2pRequest*> cleared_to_send;
    std::deque<P2pRequest*> leaving;  // Their packets have not all left this process yet.

    // Receives by rendezvous.
    std::deque<P2pRequest*> owing_reply;
    std::deque<P2pRequest*> awaiting_data;
    std::deque<P2pRequest*> reading_zero_copy;

    // The rest of the last eager message goes to this request, or else to this unexpected message.
    P2pRequest* eager_request = nullptr;
    Announcement* eager_unexpected = nullptr;
  };

  using TagAndPeer = std::pair<int, int>;

  // The credits that an eager message costs. The constant is for the Announcement that the receiver
  // may have to keep.
  static constexpr std::size_t eager_cost(std::size_t bytes) { return bytes + 128; }

  // matcher.cpp
  Peer& peer_at(int rank);
  void start(P2pRequest& request);
  void finish(P2pRequest& request);
  bool progress(int rank);
  bool progress_all();
  void log_start(const Call& call, std::uint64_t number);

  // matcher_send.cpp
  bool send_at_once(Peer& peer, const Call& call, std::size_t bytes);
  static bool try_send(Peer& peer, const PacketHeader& header, const void* payload = nullptr);
  bool send_next_packet(Peer& peer);
  static bool return_credits(Peer& peer);
  bool send_reply(Peer& peer);
  static bool announce(Peer& peer);
  static bool send_fragment(Peer& peer, P2pRequest& request, PacketHeader header);
  bool finish_sends(Peer& peer);
  void on_reply(Peer& peer, const PacketHeader& header);

  // matcher_receive.cpp
  bool receive_at_once(Peer& peer, const Call& call, std::size_t bytes);
  void post_receive(P2pRequest& request);
  P2pRequest* take_posted(int tag, int rank);
  bool receive_packets(Peer& peer, int rank);
  void on_packet(Peer& peer, int rank, Packet packet);
  void on_announcement(Peer& peer, int rank, Packet packet);
  void match(P2pRequest& request, const Announcement& message);
  bool fill(P2pRequest& request, const std::byte* fragment, std::size_t bytes);
  bool read_zero_copy(Peer& peer);

  Runtime& runtime_;
  GroupState& group_;
  const Tuning& tuning_;
  const ParallelKernels& kernels_;
  std::vector<Transport*> transports_;
  record::Label label_;

  std::mutex mutex_;
  std::vector<std::unique_ptr<Peer>> peers_;  // Each is made on first use.
  std::uint64_t requests_ = 0;
  bool stopped_ = false;

  // Entries with equal keys stay in the order of their insertion.
  std::multimap<TagAndPeer, P2pRequest*> posted_;
  std::multimap<TagAndPeer, Announcement> unexpected_;
  std::uint64_t arrivals_ = 0;
  int posted_for_any_source_ = 0;
  int first_to_serve_ = 0;
  Bypass large_receives_;

  // One request that nobody waits for stays with the scheduler, and polls for all that are parked.
  P2pRequest* poller_ = nullptr;
  std::unordered_map<P2pRequest*, Task*> parked_;
};

}  // namespace stretto::detail
