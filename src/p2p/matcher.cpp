#include "p2p/matcher.h"

#include <algorithm>

#include "base/text.h"
#include "call/route.h"
#include "sched/task.h"

namespace stretto::detail {
namespace {

// Bounds one step, so that a long message leaves room for other work.
constexpr int kPacketsSentPerStep = 8;

// However many peers share Tuning::unexpected, each may send this many of the largest eager
// messages, if that is at most twice its share. It may always send one.
constexpr std::size_t kMinEagerMessages = 16;

}  // namespace

Matcher::Matcher(ShmTransport& host, std::vector<Transport*> transports)
    : runtime_(host.runtime()),
      group_(host.group()),
      tuning_(host.tuning()),
      kernels_(host.kernels()),
      transports_(std::move(transports)),
      label_(group_.record_label()),
      peers_(group_.size()) {}

std::string Matcher::where(const P2pRequest& request) const {
  if (request.number == 0) return group_.label();
  return cat(group_.label(), ", point-to-point call ", request.number);
}

Matcher::Peer& Matcher::peer_at(int rank) {
  if (peers_[rank]) return *peers_[rank];
  const auto reaches_rank = [&](const Transport* transport) { return transport->reaches(rank); };
  auto peer = std::make_unique<Peer>();
  peer->link = (*std::ranges::find_if(transports_, reaches_rank))->open_link(rank, tuning_);
  // Both ends work out the same window.
  const std::size_t share = tuning_.unexpected / std::max(group_.size() - 1, 2);
  const std::size_t largest = eager_cost(peer->link->eager_bytes);
  peer->credit_window =
      std::max(std::clamp(kMinEagerMessages * largest, share, 2 * share), largest);
  peer->credits = peer->credit_window;
  peers_[rank] = std::move(peer);
  return *peers_[rank];
}

void Matcher::log_start(const Call& call, std::uint64_t number) {
  runtime_.record().log_start(call, group_.global(call.signature), longest_segment(call), number,
                              label_);
}

bool Matcher::try_at_once(const Call& call) {
  const int rank = call.signature.root;
  const std::size_t bytes = longest_segment_bytes(call);
  if (rank == kAnySource || bytes > std::min(tuning_.eager, tuning_.smallest_step)) return false;
  const std::scoped_lock lock(mutex_);
  Peer* const peer = peers_[rank].get();
  if (peer == nullptr || !peer->link->sends_at_once || peer->pending > 0 || stopped_ ||
      group_.error_pending()) {
    return false;
  }
  const bool sends = call.signature.op == Op::kSend;
  const bool done = sends ? send_at_once(*peer, call, bytes) : receive_at_once(*peer, call, bytes);
  if (done) log_start(call, ++requests_);
  return done;
}

Progress Matcher::advance(P2pRequest& request) {
  const std::scoped_lock lock(mutex_);
  if (request.done) return Progress::kDone;
  if (group_.has_ended()) group_.throw_if_error();
  if (stopped_) return Progress::kBlocked;  // Another thread is about to fail the group.
  const bool is_new = request.number == 0;
  bool moved = is_new;
  try {
    if (is_new) start(request);
    const bool serves_all = request.peer == kAnySource || (&request == poller_ && !parked_.empty());
    moved |= serves_all ? progress_all() : progress(request.peer);
  } catch (...) {
    stopped_ = true;  // The queues may be half updated.
    throw;
  }
  if (is_new) log_start(*request.call, request.number);
  if (request.done) return Progress::kDone;
  return moved ? Progress::kMoved : Progress::kBlocked;
}

void Matcher::start(P2pRequest& request) {
  // What a lost rank sent before it went is still delivered.
  if (group_.error_pending()) {
    const auto failure = group_.peek_failure();
    const bool may_receive = failure && failure->kind == ErrorKind::kRankLost;
    if (request.is_send() || !may_receive) group_.throw_if_error();
  }
  const Call& call = *request.call;
  request.number = ++requests_;
  request.peer = call.signature.root;
  request.data = request.is_send() ? call.in.data : call.out.data;
  request.bytes = call.bytes_moved();
  if (request.peer == kAnySource) {
    ++posted_for_any_source_;
    return post_receive(request);
  }
  Peer& peer = peer_at(request.peer);
  ++peer.pending;
  if (!request.is_send()) return post_receive(request);
  // A rank that only sends has not yet read the credits that have come back.
  if (peer.credits < eager_cost(request.bytes) && request.bytes <= peer.link->eager_bytes) {
    receive_packets(peer, request.peer);
  }
  peer.unannounced.push_back(&request);
}

void Matcher::finish(P2pRequest& request) {
  request.done = true;
  --peers_[request.peer]->pending;
  if (poller_ == nullptr) return;
  auto to_wake = parked_.find(&request);
  if (&request == poller_) {
    to_wake = parked_.begin();
    poller_ = parked_.empty() ? nullptr : to_wake->first;
  }
  if (to_wake == parked_.end()) return;
  to_wake->second->unpark();
  parked_.erase(to_wake);
}

void Matcher::park(P2pRequest& request, Task& task) {
  const std::scoped_lock lock(mutex_);
  if (request.done || request.number == 0 || stopped_) return;
  if (poller_ == nullptr) poller_ = &request;
  if (poller_ == &request) return;
  parked_[&request] = &task;
  task.park();
}

bool Matcher::progress(int rank) {
  Peer& peer = peer_at(rank);
  bool moved = false;
  for (int i = 0; i < kPacketsSentPerStep && send_next_packet(peer); ++i) moved = true;
  moved |= finish_sends(peer);
  moved |= receive_packets(peer, rank);
  moved |= read_zero_copy(peer);
  return moved;
}

// Each pass starts at another rank, so that a busy sender cannot starve the others.
bool Matcher::progress_all() {
  bool moved = false;
  first_to_serve_ = (first_to_serve_ + 1) % group_.size();
  for (int i = 0; i < group_.size(); ++i) {
    const int rank = (first_to_serve_ + i) % group_.size();
    const bool has_requests = peers_[rank] && peers_[rank]->pending > 0;
    if (has_requests || posted_for_any_source_ > 0) moved |= progress(rank);
  }
  return moved;
}

void Matcher::wake_on_change(Sleepers who) const {
  for (Transport* transport : transports_) transport->wake_on_packet(who);
}

P2pRequest Matcher::read(const P2pRequest& request) {
  const std::scoped_lock lock(mutex_);
  return request;
}

void Matcher::stop() {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  for (Transport* transport : transports_) transport->reclaim_buffers();
}

}  // namespace stretto::detail
