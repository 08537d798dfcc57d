#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "call/call.h"
#include "collectives/ring.h"
#include "sched/state_machine.h"

namespace stretto::detail {

// A send or a receive under way. The matcher's mutex guards it.
struct P2pRequest {
  const Call* call = nullptr;
  std::uint64_t number = 0;  // Among this rank's sends and receives in the group.
  int peer = 0;              // kAnySource until it is matched.
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t moved = 0;
  std::uint64_t offer = 0;
  const std::byte* exposed = nullptr;  // The sender's buffer, if it is read in place.
  bool done = false;
};

// Matches a group's sends with its receives, by peer and tag, first in first out.
//
// A small message is copied through the pipe at once, and kept on the heap if it has to be passed
// over. A large one is only announced, and moves when its receive has been posted. A send is done
// when its last segment is in the pipe, which outlives the sender. A rank empties a pipe whenever
// it has anything pending with that peer, so a message that nobody wants yet holds up no other.
class Matcher {
 public:
  explicit Matcher(GroupState& members);

  GroupState& members() const { return members_; }

  // Starts the request the first time, and moves all that is pending with its peer.
  Progress advance(P2pRequest& request);

  // Does a blocking send or receive of one segment with no P2pRequest, if nothing stands in its way
  // and a short spin is enough. Otherwise it has done nothing.
  bool try_at_once(const Call& call);

  // Takes back a receive from any source; false if it has been matched.
  bool withdraw(P2pRequest& request);

  // A request's state as of now.
  P2pRequest read(const P2pRequest& request);

  // After the group has failed: when this returns, no request is touched any more.
  void quiesce();

  // `group "dp", point-to-point call 3`.
  std::string where(const P2pRequest& request) const;
  void relabel();

 private:
  // A message that came before its receive.
  struct Unexpected {
    int peer = 0;
    Envelope::PacketHeader face;
    std::uint64_t offer = 0;
    Offset offset = 0;
    std::vector<std::byte> data = {};
  };

  struct Link {
    Link(GroupState& members, int peer) : writer(members, peer), reader(members, peer) {}

    RingWriter writer;
    RingReader reader;
    int pending = 0;  // Letters to or from this peer.

    std::deque<P2pRequest*>
        unannounced;  // An eager send stays at the front until its last segment.
    std::map<std::uint64_t, P2pRequest*> offered;
    std::deque<P2pRequest*> accepted;

    std::deque<P2pRequest*> owing_reply;
    std::deque<P2pRequest*> awaiting_data;
    std::deque<P2pRequest*> reading_zero_copy;
    // Where the rest of the last eager message goes: one of the two.
    P2pRequest* filling = nullptr;
    Unexpected* filling_early = nullptr;
  };

  Link& link_to(int peer);
  void start(P2pRequest& request);
  void finish(P2pRequest& request);
  bool move(int peer);
  void add_to_record(const Call& call, std::uint64_t number);

  // matcher_send.cpp
  bool send_at_once(Link& link, const Call& call, std::size_t bytes);
  bool flush(Link& link);
  bool announce(Link& link);
  bool send_segment(Link& link, P2pRequest& request, Envelope::PacketHeader face);
  void on_reply(Link& link, const Envelope::PacketHeader& face);

  // matcher_receive.cpp
  bool receive_at_once(Link& link, const Call& call, std::size_t bytes);
  void post_receive(P2pRequest& request);
  void on_envelope(Link& link, int peer, const Envelope& envelope);
  void on_announcement(Link& link, Unexpected message, const std::byte* segment);
  void match(P2pRequest& request, const Unexpected& message);
  bool fill(P2pRequest& request, const std::byte* segment, std::size_t bytes);
  void read_zero_copy(Link& link);

  GroupState& members_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<P2pRequest*> posted_;  // Receives without a match, the oldest first.
  std::list<Unexpected> early_;
  int any_source_ = 0;  // How many of the posted take any source.
  Bypass filling_;      // For large receives.
  int first_to_serve_ = 0;
  std::uint64_t requests_ = 0;
  bool broken_ = false;
  record::Label label_;
};

}  // namespace stretto::detail
