#include "collectives/matcher.h"

#include "base/errors.h"
#include "call/route.h"
#include "collectives/channel.h"
#include "collectives/supervised_call.h"

namespace stretto::detail {
namespace {

// Bounds one step, so that a long message leaves room for other work.
constexpr int kEnvelopesPerStep = 8;

}  // namespace

Matcher::Matcher(GroupState& members) : members_(members), links_(members.size()) { relabel(); }

void Matcher::relabel() { label_ = label_of(members_, nullptr); }

std::string Matcher::where(const P2pRequest& request) const {
  const std::string group = cat("group ", quote(members_.name()));
  return request.number == 0 ? group : cat(group, ", point-to-point call ", request.number);
}

Matcher::Link& Matcher::link_to(int peer) {
  std::unique_ptr<Link>& link = links_[peer];
  if (!link) link = std::make_unique<Link>(members_, peer);
  return *link;
}

void Matcher::add_to_record(const Call& call, std::uint64_t number) {
  members_.record().start_after_fence(call, members_.global(call.signature), longest_segment(call),
                                      number, label_);
}

bool Matcher::try_at_once(const Call& call) {
  const int peer = call.signature.root;
  const std::size_t bytes = longest_segment(call) * size_of(call.signature.dtype);
  const Tuning& tuning = members_.tuning();
  if (peer == kAnySource || bytes > std::min(tuning.eager, tuning.smallest_step)) return false;
  const std::scoped_lock lock(mutex_);
  Link* link = links_[peer].get();
  if (link == nullptr || link->pending > 0 || broken_ || members_.error_pending()) return false;
  const bool sends = call.signature.op == Op::kSend;
  const bool done = sends ? send_at_once(*link, call, bytes) : receive_at_once(*link, call, bytes);
  if (done) add_to_record(call, ++requests_);
  return done;
}

Progress Matcher::advance(P2pRequest& request) {
  const std::scoped_lock lock(mutex_);
  if (request.done) return Progress::kDone;
  if (members_.failed()) members_.check();
  if (broken_) return Progress::kBlocked;  // Another thread is about to fail the group.
  broken_ = true;
  bool moved = request.number == 0;
  if (moved) start(request);
  const bool first = moved;
  if (request.peer != kAnySource) moved |= move(request.peer);
  for (int i = 0; request.peer == kAnySource && i < members_.size(); ++i) {
    // In turns, so that a busy sender cannot starve the others.
    if (++first_to_serve_ == members_.size()) first_to_serve_ = 0;
    if (members_.own().slot(first_to_serve_).pipe.load() != 0) moved |= move(first_to_serve_);
  }
  broken_ = false;
  if (first) add_to_record(*request.call, request.number);
  if (request.done) return Progress::kDone;
  return moved ? Progress::kMoved : Progress::kBlocked;
}

void Matcher::start(P2pRequest& request) {
  const Call& call = *request.call;
  const bool sends = call.signature.op == Op::kSend;
  // What a lost rank sent before it went is still delivered.
  if (members_.error_pending()) {
    const auto cause = members_.alarm();
    if (sends || !cause || cause->kind() != ErrorKind::kRankLost) members_.check();
  }
  request.number = ++requests_;
  request.peer = call.signature.root;
  request.data = sends ? call.in.data : call.out.data;
  request.bytes = call.bytes_moved();
  ++(request.peer == kAnySource ? any_source_ : link_to(request.peer).pending);
  if (!sends) return post_receive(request);
  if (members_.gone(request.peer)) throw lose_ranks(members_, where(request), call, {request.peer});
  link_to(request.peer).unannounced.push_back(&request);
}

void Matcher::finish(P2pRequest& request) {
  request.done = true;
  --links_[request.peer]->pending;
}

bool Matcher::move(int peer) {
  Link& link = link_to(peer);
  bool moved = false;
  for (int i = 0; i < kEnvelopesPerStep && flush(link); ++i) moved = true;
  for (int i = 0; i < kEnvelopesPerStep && link.pending + any_source_ > 0; ++i) {
    const Envelope* envelope = link.reader.peek();
    if (envelope == nullptr) break;
    on_envelope(link, peer, *envelope);
    link.reader.pop();
    moved = true;
  }
  if (!link.reading_zero_copy.empty()) {
    read_zero_copy(link);
    moved = true;
  }
  return moved;
}

bool Matcher::withdraw(P2pRequest& request) {
  const std::scoped_lock lock(mutex_);
  if (broken_ || std::erase(posted_, &request) == 0) return false;
  --any_source_;
  return true;
}

P2pRequest Matcher::read(const P2pRequest& request) {
  const std::scoped_lock lock(mutex_);
  return request;
}

void Matcher::quiesce() {
  const std::scoped_lock lock(mutex_);
  broken_ = true;
}

}  // namespace stretto::detail
