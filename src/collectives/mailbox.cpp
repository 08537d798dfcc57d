#include "collectives/mailbox.h"

#include "base/errors.h"
#include "collectives/channel.h"
#include "collectives/group_operation.h"
#include "collectives/route.h"

namespace stretto::detail {
namespace {

// Bounds one step, so that a long message leaves room for other work.
constexpr int kEnvelopesPerStep = 8;

}  // namespace

Mailbox::Mailbox(Members& members) : members_(members), links_(members.size()) { relabel(); }

void Mailbox::relabel() { label_ = label_of(members_, nullptr); }

std::string Mailbox::where(const Letter& letter) const {
  const std::string group = cat("group ", quote(members_.name()));
  return letter.number == 0 ? group : cat(group, ", point-to-point call ", letter.number);
}

Mailbox::Link& Mailbox::link_to(int peer) {
  std::unique_ptr<Link>& link = links_[peer];
  if (!link) link = std::make_unique<Link>(members_, peer);
  return *link;
}

void Mailbox::add_to_record(const Call& call, std::uint64_t number) {
  members_.record().start_after_fence(call, members_.global(call.signature), longest_piece(call),
                                      number, label_);
}

bool Mailbox::try_at_once(const Call& call) {
  const int peer = call.signature.root;
  const std::size_t bytes = longest_piece(call) * size_of(call.signature.dtype);
  const Tuning& tuning = members_.tuning();
  if (peer == kAnySource || bytes > std::min(tuning.eager, tuning.smallest_step)) return false;
  const std::scoped_lock lock(mutex_);
  Link* link = links_[peer].get();
  if (link == nullptr || link->pending > 0 || broken_ || members_.alarmed()) return false;
  const bool sends = call.signature.op == Op::kSend;
  const bool done = sends ? send_at_once(*link, call, bytes) : receive_at_once(*link, call, bytes);
  if (done) add_to_record(call, ++letters_);
  return done;
}

Progress Mailbox::advance(Letter& letter) {
  const std::scoped_lock lock(mutex_);
  if (letter.done) return Progress::kDone;
  if (members_.failed()) members_.check();
  if (broken_) return Progress::kBlocked;  // Another thread is about to fail the group.
  broken_ = true;
  bool moved = letter.number == 0;
  if (moved) start(letter);
  const bool first = moved;
  if (letter.peer != kAnySource) moved |= move(letter.peer);
  for (int i = 0; letter.peer == kAnySource && i < members_.size(); ++i) {
    // In turns, so that a busy sender cannot starve the others.
    if (++first_to_serve_ == members_.size()) first_to_serve_ = 0;
    if (members_.own().seat(first_to_serve_).pipe.load() != 0) moved |= move(first_to_serve_);
  }
  broken_ = false;
  if (first) add_to_record(*letter.call, letter.number);
  if (letter.done) return Progress::kDone;
  return moved ? Progress::kMoved : Progress::kBlocked;
}

void Mailbox::start(Letter& letter) {
  const Call& call = *letter.call;
  const bool sends = call.signature.op == Op::kSend;
  // What a lost rank sent before it went is still delivered.
  if (members_.alarmed()) {
    const auto cause = members_.alarm();
    if (sends || !cause || cause->kind() != ErrorKind::kRankLost) members_.check();
  }
  letter.number = ++letters_;
  letter.peer = call.signature.root;
  letter.data = sends ? call.in.data : call.out.data;
  letter.bytes = call.bytes_moved();
  ++(letter.peer == kAnySource ? any_source_ : link_to(letter.peer).pending);
  if (!sends) return post_receive(letter);
  if (members_.gone(letter.peer)) throw lose_ranks(members_, where(letter), call, {letter.peer});
  link_to(letter.peer).unannounced.push_back(&letter);
}

void Mailbox::finish(Letter& letter) {
  letter.done = true;
  --links_[letter.peer]->pending;
}

bool Mailbox::move(int peer) {
  Link& link = link_to(peer);
  bool moved = false;
  for (int i = 0; i < kEnvelopesPerStep && flush(link); ++i) moved = true;
  for (int i = 0; i < kEnvelopesPerStep && link.pending + any_source_ > 0; ++i) {
    const Envelope* envelope = link.inlet.peek();
    if (envelope == nullptr) break;
    on_envelope(link, peer, *envelope);
    link.inlet.pop();
    moved = true;
  }
  if (!link.reading_in_place.empty()) {
    read_in_place(link);
    moved = true;
  }
  return moved;
}

bool Mailbox::withdraw(Letter& letter) {
  const std::scoped_lock lock(mutex_);
  if (broken_ || std::erase(posted_, &letter) == 0) return false;
  --any_source_;
  return true;
}

Letter Mailbox::read(const Letter& letter) {
  const std::scoped_lock lock(mutex_);
  return letter;
}

void Mailbox::quiesce() {
  const std::scoped_lock lock(mutex_);
  broken_ = true;
}

}  // namespace stretto::detail
