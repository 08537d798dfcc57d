// What a matcher writes into its pipes.
#include "collectives/matcher.h"

namespace stretto::detail {

using enum Envelope::Kind;

bool Matcher::send_at_once(Link& link, const Call& call, std::size_t bytes) {
  if (members_.gone(call.signature.root)) return false;
  try {
    const bool sent = link.writer.try_send({.kind = kEager,
                                            .dtype = call.signature.dtype,
                                            .tag = call.tag,
                                            .count = call.in.count,
                                            .bytes = static_cast<std::uint32_t>(bytes)},
                                           call.in.data);
    if (sent) link.writer.prepare(bytes);
    return sent;
  } catch (const Error&) {
    return false;  // Out of memory, which the usual way will report.
  }
}

// Sends one envelope, if there is one to send and room for it.
bool Matcher::flush(Link& link) {
  if (!link.owing_reply.empty()) {
    P2pRequest& request = *link.owing_reply.front();
    const bool taken = request.exposed != nullptr;
    if (!link.writer.try_send({.kind = taken ? kFin : kCts, .count = request.offer}, nullptr)) {
      return false;
    }
    link.owing_reply.pop_front();
    if (taken) {
      finish(request);
    } else {
      link.awaiting_data.push_back(&request);
    }
    return true;
  }
  if (!link.unannounced.empty() && announce(link)) return true;
  if (link.accepted.empty() || !send_segment(link, *link.accepted.front(), {.kind = kData})) {
    return false;
  }
  if (link.accepted.front()->done) link.accepted.pop_front();
  return true;
}

bool Matcher::announce(Link& link) {
  P2pRequest& request = *link.unannounced.front();
  const Call& call = *request.call;
  Envelope::PacketHeader face = {
      .dtype = call.signature.dtype, .tag = call.tag, .count = call.in.count};
  if (request.bytes <= members_.tuning().eager) {
    face.kind = request.moved == 0 ? kEager : kEagerMore;
    if (!send_segment(link, request, face)) return false;
    if (request.done) link.unannounced.pop_front();
    return true;
  }
  const auto offset =
      members_[members_.rank()].process->mapping().find(request.data, request.bytes);
  face.kind = offset && request.bytes >= members_.tuning().zero_copy ? kRtsZeroCopy : kRts;
  face.bytes = sizeof(Offset);
  const Offset payload = offset.value_or(0);
  if (!link.writer.try_send(face, &payload)) return false;
  link.offered[link.writer.sent()] = &request;
  link.unannounced.pop_front();
  return true;
}

bool Matcher::send_segment(Link& link, P2pRequest& request, Envelope::PacketHeader face) {
  const Tuning& tuning = members_.tuning();
  face.bytes = std::min(request.bytes - request.moved, tuning.step(request.bytes, tuning.ring / 4));
  if (!link.writer.try_send(face, request.data + request.moved)) return false;
  request.moved += face.bytes;
  if (request.moved < request.bytes) return true;
  link.writer.prepare(request.bytes);
  finish(request);
  return true;
}

void Matcher::on_reply(Link& link, const Envelope::PacketHeader& face) {
  P2pRequest& request = *link.offered.at(face.count);
  link.offered.erase(face.count);
  if (face.kind == kFin) return finish(request);
  link.accepted.push_back(&request);
}

}  // namespace stretto::detail
