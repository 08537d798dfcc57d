// What the Matcher does with the packets that it receives.

#include <algorithm>
#include <atomic>

#include "call/check.h"
#include "kernels/copy.h"
#include "p2p/matcher.h"
#include "sched/backoff.h"

namespace stretto::detail {
namespace {

// Bounds one step, so that a long message leaves room for other work.
constexpr int kPacketsReceivedPerStep = 8;

}  // namespace

bool Matcher::receive_at_once(Peer& peer, const Call& call, std::size_t bytes) {
  // Credits that are due must be returned, which the usual path does.
  if (posted_for_any_source_ > 0 || !unexpected_.empty() ||
      peer.credits_owed >= peer.credit_window / 4) {
    return false;
  }
  Packet packet;
  const auto has_arrived = [&] {
    packet = peer.link->peek();
    return packet.header != nullptr;
  };
  if (!spin_briefly(runtime_.oversubscription(), has_arrived)) return false;
  const PacketHeader& header = *packet.header;
  if (header.kind != PacketHeader::Kind::kEager || header.tag != call.tag ||
      header.bytes != bytes || !fits(call, header.dtype, header.count, false)) {
    return false;
  }
  copy_bytes(call.out.data, packet.payload, bytes);
  peer.link->pop();
  peer.credits_owed += eager_cost(bytes);
  return true;
}

void Matcher::post_receive(P2pRequest& request) {
  const int tag = request.call->tag;
  const int last_peer = request.peer == kAnySource ? group_.size() - 1 : request.peer;
  const auto end = unexpected_.upper_bound({tag, last_peer});
  auto oldest = end;
  // This looks at the first message of each peer that the receive would accept.
  for (auto first = unexpected_.lower_bound({tag, request.peer}); first != end;
       first = unexpected_.upper_bound(first->first)) {
    if (oldest == end || first->second.arrival < oldest->second.arrival) oldest = first;
  }
  if (oldest == end) {
    posted_.emplace(TagAndPeer(tag, request.peer), &request);
    return;
  }
  const Announcement& message = oldest->second;
  Peer& peer = *peers_[message.peer];
  match(request, message);
  if (message.header.kind == PacketHeader::Kind::kEager &&
      !fill(request, message.data.data(), message.data.size())) {
    peer.eager_request = &request;
  }
  unexpected_.erase(oldest);
  return_credits(peer);
}

// Removes the oldest posted receive that accepts a message with this tag from this rank.
P2pRequest* Matcher::take_posted(int tag, int rank) {
  auto oldest = posted_.end();
  for (const TagAndPeer& key : {TagAndPeer(tag, rank), TagAndPeer(tag, kAnySource)}) {
    const auto first = posted_.lower_bound(key);
    if (first == posted_.end() || first->first != key) continue;
    if (oldest == posted_.end() || first->second->number < oldest->second->number) oldest = first;
  }
  if (oldest == posted_.end()) return nullptr;
  return posted_.extract(oldest).mapped();
}

bool Matcher::receive_packets(Peer& peer, int rank) {
  int received = 0;
  for (; received < kPacketsReceivedPerStep && peer.pending + posted_for_any_source_ > 0;
       ++received) {
    const Packet packet = peer.link->peek();
    if (!packet) break;
    on_packet(peer, rank, packet);
    peer.link->pop();
  }
  if (received > 0) return_credits(peer);
  return received > 0;
}

void Matcher::on_packet(Peer& peer, int rank, Packet packet) {
  using enum PacketHeader::Kind;
  const PacketHeader& header = *packet.header;
  switch (header.kind) {
    case kEager:
    case kRts:
    case kRtsZeroCopy:
      on_announcement(peer, rank, packet);
      break;
    case kEagerMore:
      if (peer.eager_request != nullptr) {
        fill(*peer.eager_request, packet.payload, header.bytes);
      } else {
        std::vector<std::byte>& data = peer.eager_unexpected->data;
        data.insert(data.end(), packet.payload, packet.payload + header.bytes);
      }
      break;
    case kData:
      if (fill(*peer.awaiting_data.front(), packet.payload, header.bytes)) {
        peer.awaiting_data.pop_front();
      }
      break;
    case kCts:
    case kFin:
      on_reply(peer, header);
      break;
    case kCredit:
      peer.credits += header.count;
      break;
  }
}

void Matcher::on_announcement(Peer& peer, int rank, Packet packet) {
  const PacketHeader& header = *packet.header;
  const bool is_eager = header.kind == PacketHeader::Kind::kEager;
  Announcement message = {.peer = rank, .header = header, .arrival = ++arrivals_};
  if (!is_eager)
    std::copy_n(packet.payload, sizeof(Rendezvous),
                reinterpret_cast<std::byte*>(&message.rendezvous));
  if (P2pRequest* const request = take_posted(header.tag, rank)) {
    match(*request, message);
    if (is_eager && !fill(*request, packet.payload, header.bytes)) peer.eager_request = request;
    return;
  }
  Announcement& kept =
      unexpected_.emplace(TagAndPeer(header.tag, rank), std::move(message))->second;
  if (!is_eager) return;
  kept.data.assign(packet.payload, packet.payload + header.bytes);
  peer.eager_request = nullptr;
  peer.eager_unexpected = &kept;
}

void Matcher::match(P2pRequest& request, const Announcement& message) {
  const PacketHeader& header = message.header;
  if (!fits(*request.call, header.dtype, header.count, group_.loose_dtypes())) {
    const int rank = group_.rank();
    const Signature send = {.op = Op::kSend, .dtype = header.dtype, .root = group_.global(rank)};
    const std::string reason =
        describe_calls({{{group_.global(rank)}, group_.describe(*request.call)},
                        {{group_.global(message.peer)}, describe(send, header.count, header.tag)}});
    const std::string lines = runtime_.status().explain(
        {{group_.global(rank), text_of_site(request.call->site.index())},
         {group_.global(message.peer), peers_[message.peer]->link->peer_site(header.site)}});
    throw group_.fail(Failure::of_call(ErrorKind::kMismatch, {rank, message.peer}, where(request),
                                       reason + lines));
  }
  Peer& peer = *peers_[message.peer];
  if (std::exchange(request.peer, message.peer) == kAnySource) {
    --posted_for_any_source_;
    ++peer.pending;
  }
  request.send_id = message.rendezvous.send_id;
  if (header.kind == PacketHeader::Kind::kEager) {
    peer.credits_owed += eager_cost(request.bytes);
  } else if (header.kind == PacketHeader::Kind::kRts) {
    peer.link->expect_data({request.data, request.bytes}, request.call->guard);
    peer.owing_reply.push_back(&request);
  } else {
    request.zero_copy_source = peer.link->resolve(message.rendezvous.handle);
    peer.reading_zero_copy.push_back(&request);
  }
}

// Copies the next fragment into a receive's buffer, unless the link has put it there. Returns
// whether the receive is now complete.
bool Matcher::fill(P2pRequest& request, const std::byte* fragment, std::size_t bytes) {
  request.call->check_buffers();
  std::byte* const to = request.data + request.moved;
  if (fragment == to) {
    // The link has written it straight into the buffer.
  } else if (request.bytes >= tuning_.uncached) {
    kernels_.copy(to, fragment, bytes, large_receives_);
  } else {
    kernels_.copy(to, fragment, bytes);
  }
  request.moved += bytes;
  if (request.moved == request.bytes) finish(request);
  return request.done;
}

bool Matcher::read_zero_copy(Peer& peer) {
  if (peer.reading_zero_copy.empty()) return false;
  P2pRequest& request = *peer.reading_zero_copy.front();
  if (request.moved == request.bytes) return false;  // Its sender has given up; see below.
  request.call->check_buffers();
  const std::size_t bytes = std::min(request.bytes - request.moved, tuning_.chunk);
  kernels_.copy(request.data + request.moved, request.zero_copy_source + request.moved, bytes);
  request.moved += bytes;
  if (request.moved < request.bytes) return true;
  // A sender that has given up has its buffer back, and may have changed it during the copy. The
  // receive must never finish then.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (!peer.link->peer_is_active()) return true;
  peer.reading_zero_copy.pop_front();
  peer.owing_reply.push_back(&request);
  return true;
}

}  // namespace stretto::detail
