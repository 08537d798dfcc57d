// What a mailbox writes into its pipes.
#include "collectives/mailbox.h"

namespace stretto::detail {

using enum Envelope::Kind;

bool Mailbox::send_at_once(Link& link, const Call& call, std::size_t bytes) {
  if (members_.gone(call.signature.root)) return false;
  try {
    const bool sent = link.outlet.try_send({.kind = kEager,
                                            .dtype = call.signature.dtype,
                                            .tag = call.tag,
                                            .count = call.in.count,
                                            .bytes = static_cast<std::uint32_t>(bytes)},
                                           call.in.data);
    if (sent) link.outlet.prepare(bytes);
    return sent;
  } catch (const Error&) {
    return false;  // Out of memory, which the usual way will report.
  }
}

// Sends one envelope, if there is one to send and room for it.
bool Mailbox::flush(Link& link) {
  if (!link.owing_reply.empty()) {
    Letter& letter = *link.owing_reply.front();
    const bool taken = letter.exposed != nullptr;
    if (!link.outlet.try_send({.kind = taken ? kTaken : kAccept, .count = letter.offer}, nullptr)) {
      return false;
    }
    link.owing_reply.pop_front();
    if (taken) {
      finish(letter);
    } else {
      link.awaiting_data.push_back(&letter);
    }
    return true;
  }
  if (!link.unannounced.empty() && announce(link)) return true;
  if (link.accepted.empty() || !send_piece(link, *link.accepted.front(), {.kind = kData})) {
    return false;
  }
  if (link.accepted.front()->done) link.accepted.pop_front();
  return true;
}

bool Mailbox::announce(Link& link) {
  Letter& letter = *link.unannounced.front();
  const Call& call = *letter.call;
  Envelope::Face face = {.dtype = call.signature.dtype, .tag = call.tag, .count = call.in.count};
  if (letter.bytes <= members_.tuning().eager) {
    face.kind = letter.moved == 0 ? kEager : kEagerMore;
    if (!send_piece(link, letter, face)) return false;
    if (letter.done) link.unannounced.pop_front();
    return true;
  }
  const auto offset = members_[members_.rank()].process->mapping().find(letter.data, letter.bytes);
  face.kind = offset && letter.bytes >= members_.tuning().in_place ? kExposed : kOffer;
  face.bytes = sizeof(Offset);
  const Offset payload = offset.value_or(0);
  if (!link.outlet.try_send(face, &payload)) return false;
  link.offered[link.outlet.sent()] = &letter;
  link.unannounced.pop_front();
  return true;
}

bool Mailbox::send_piece(Link& link, Letter& letter, Envelope::Face face) {
  const Tuning& tuning = members_.tuning();
  face.bytes = std::min(letter.bytes - letter.moved, tuning.step(letter.bytes, tuning.ring / 4));
  if (!link.outlet.try_send(face, letter.data + letter.moved)) return false;
  letter.moved += face.bytes;
  if (letter.moved < letter.bytes) return true;
  link.outlet.prepare(letter.bytes);
  finish(letter);
  return true;
}

void Mailbox::on_reply(Link& link, const Envelope::Face& face) {
  Letter& letter = *link.offered.at(face.count);
  link.offered.erase(face.count);
  if (face.kind == kTaken) return finish(letter);
  link.accepted.push_back(&letter);
}

}  // namespace stretto::detail
