// The packets that the Matcher sends.

#include <algorithm>

#include "p2p/matcher.h"

namespace stretto::detail {

bool Matcher::try_send(Peer& peer, const PacketHeader& header, const void* payload) {
  if (!peer.link->try_send(header, payload)) return false;
  ++peer.packets_sent;
  return true;
}

bool Matcher::send_at_once(Peer& peer, const Call& call, std::size_t bytes) {
  if (peer.credits < eager_cost(bytes) || !peer.link->peer_is_active()) return false;
  const PacketHeader header = {.kind = PacketHeader::Kind::kEager,
                               .dtype = call.signature.dtype,
                               .site = call.site.index(),
                               .tag = call.tag,
                               .count = call.in.count,
                               .bytes = static_cast<std::uint32_t>(bytes)};
  try {
    if (!try_send(peer, header, call.in.data)) return false;
  } catch (const Error&) {
    return false;  // The ring could not be allocated, which the usual path will report.
  }
  peer.credits -= eager_cost(bytes);
  peer.link->prefetch_for_send(bytes);
  return true;
}

// Sends one packet, if there is one to send and room for it.
bool Matcher::send_next_packet(Peer& peer) {
  if (return_credits(peer)) return true;
  if (!peer.owing_reply.empty()) return send_reply(peer);
  if (!peer.unannounced.empty() && announce(peer)) return true;
  if (peer.cleared_to_send.empty()) return false;
  P2pRequest& request = *peer.cleared_to_send.front();
  const PacketHeader header = {.kind = PacketHeader::Kind::kData,
                               .dtype = request.call->signature.dtype,
                               .count = request.call->in.count};
  if (!send_fragment(peer, request, header)) return false;
  if (request.moved == request.bytes) peer.cleared_to_send.pop_front();
  return true;
}

// Credits go back in batches, so that they add few packets.
bool Matcher::return_credits(Peer& peer) {
  if (peer.credits_owed < peer.credit_window / 4) return false;
  if (!try_send(peer, {.kind = PacketHeader::Kind::kCredit, .count = peer.credits_owed}))
    return false;
  peer.credits_owed = 0;
  return true;
}

bool Matcher::send_reply(Peer& peer) {
  P2pRequest& request = *peer.owing_reply.front();
  const bool has_read_it = request.zero_copy_source != nullptr;
  const auto kind = has_read_it ? PacketHeader::Kind::kFin : PacketHeader::Kind::kCts;
  if (!try_send(peer, {.kind = kind, .count = request.send_id})) return false;
  peer.owing_reply.pop_front();
  if (has_read_it) {
    finish(request);
  } else {
    peer.awaiting_data.push_back(&request);
  }
  return true;
}

// Sends the next packet of the oldest send that has not been announced whole.
bool Matcher::announce(Peer& peer) {
  P2pRequest& request = *peer.unannounced.front();
  const Call& call = *request.call;
  PacketHeader header = {.dtype = call.signature.dtype,
                         .site = call.site.index(),
                         .tag = call.tag,
                         .count = call.in.count};
  const bool has_begun = request.moved > 0;
  if (!has_begun && !peer.link->peer_is_active()) return false;
  const std::size_t cost = eager_cost(request.bytes);
  if (has_begun || (request.bytes <= peer.link->eager_bytes && cost <= peer.credits)) {
    header.kind = has_begun ? PacketHeader::Kind::kEagerMore : PacketHeader::Kind::kEager;
    if (!send_fragment(peer, request, header)) return false;
    if (!has_begun) peer.credits -= cost;
    if (request.moved == request.bytes) peer.unannounced.pop_front();
    return true;
  }
  const auto handle = peer.link->expose(request.data, request.bytes);
  const Rendezvous rendezvous = {request.number, handle.value_or(0)};
  header.kind = handle ? PacketHeader::Kind::kRtsZeroCopy : PacketHeader::Kind::kRts;
  header.bytes = sizeof rendezvous;
  if (!try_send(peer, header, &rendezvous)) return false;
  peer.awaiting_reply[request.number] = &request;
  peer.unannounced.pop_front();
  return true;
}

bool Matcher::send_fragment(Peer& peer, P2pRequest& request, PacketHeader header) {
  request.call->check_buffers();
  header.bytes = std::min(request.bytes - request.moved, peer.link->fragment_bytes(request.bytes));
  if (!try_send(peer, header, request.data + request.moved)) return false;
  request.moved += header.bytes;
  if (request.moved < request.bytes) return true;
  peer.link->prefetch_for_send(request.bytes);
  request.last_packet = peer.packets_sent;
  peer.leaving.push_back(&request);
  return true;
}

// A send is done when its last packet has left this process.
bool Matcher::finish_sends(Peer& peer) {
  bool finished = false;
  while (!peer.leaving.empty() &&
         peer.leaving.front()->last_packet <= peer.link->completed_sends()) {
    finish(*peer.leaving.front());
    peer.leaving.pop_front();
    finished = true;
  }
  return finished;
}

void Matcher::on_reply(Peer& peer, const PacketHeader& header) {
  P2pRequest& request = *peer.awaiting_reply.at(header.count);
  peer.awaiting_reply.erase(header.count);
  if (header.kind == PacketHeader::Kind::kFin) {
    finish(request);
  } else {
    peer.cleared_to_send.push_back(&request);
  }
}

}  // namespace stretto::detail
