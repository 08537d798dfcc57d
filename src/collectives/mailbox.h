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

#include "collectives/pipe.h"
#include "runtime/call.h"
#include "runtime/operation.h"

namespace stretto::detail {

// A send or a receive under way. The mailbox's mutex guards it.
struct Letter {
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
// when its last piece is in the pipe, which outlives the sender. A rank empties a pipe whenever it
// has anything pending with that peer, so a message that nobody wants yet holds up no other.
class Mailbox {
 public:
  explicit Mailbox(Members& members);

  Members& members() const { return members_; }

  // Starts the letter the first time, and moves all that is pending with its peer.
  Progress advance(Letter& letter);

  // Does a blocking send or receive of one piece with no Letter, if nothing stands in its way and a
  // short spin is enough. Otherwise it has done nothing.
  bool try_at_once(const Call& call);

  // Takes back a receive from any source; false if it has been matched.
  bool withdraw(Letter& letter);

  // A letter's state as of now.
  Letter read(const Letter& letter);

  // After the group has failed: when this returns, no letter is touched any more.
  void quiesce();

  // `group "dp", point-to-point call 3`.
  std::string where(const Letter& letter) const;
  void relabel();

 private:
  // A message that came before its receive.
  struct Early {
    int peer = 0;
    Envelope::Face face;
    std::uint64_t offer = 0;
    Offset offset = 0;
    std::vector<std::byte> data = {};
  };

  struct Link {
    Link(Members& members, int peer) : outlet(members, peer), inlet(members, peer) {}

    Outlet outlet;
    Inlet inlet;
    int pending = 0;  // Letters to or from this peer.

    std::deque<Letter*> unannounced;  // An eager send stays at the front until its last piece.
    std::map<std::uint64_t, Letter*> offered;
    std::deque<Letter*> accepted;

    std::deque<Letter*> owing_reply;
    std::deque<Letter*> awaiting_data;
    std::deque<Letter*> reading_in_place;
    // Where the rest of the last eager message goes: one of the two.
    Letter* filling = nullptr;
    Early* filling_early = nullptr;
  };

  Link& link_to(int peer);
  void start(Letter& letter);
  void finish(Letter& letter);
  bool move(int peer);
  void add_to_record(const Call& call, std::uint64_t number);

  // mailbox_send.cpp
  bool send_at_once(Link& link, const Call& call, std::size_t bytes);
  bool flush(Link& link);
  bool announce(Link& link);
  bool send_piece(Link& link, Letter& letter, Envelope::Face face);
  void on_reply(Link& link, const Envelope::Face& face);

  // mailbox_receive.cpp
  bool receive_at_once(Link& link, const Call& call, std::size_t bytes);
  void post_receive(Letter& letter);
  void on_envelope(Link& link, int peer, const Envelope& envelope);
  void on_announcement(Link& link, Early message, const std::byte* piece);
  void match(Letter& letter, const Early& message);
  bool fill(Letter& letter, const std::byte* piece, std::size_t bytes);
  void read_in_place(Link& link);

  Members& members_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Link>> links_;
  std::vector<Letter*> posted_;  // Receives without a match, the oldest first.
  std::list<Early> early_;
  int any_source_ = 0;  // How many of the posted take any source.
  Bypass filling_;      // For large receives.
  int first_to_serve_ = 0;
  std::uint64_t letters_ = 0;
  bool broken_ = false;
  record::Label label_;
};

}  // namespace stretto::detail
