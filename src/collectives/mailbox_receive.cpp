// What a mailbox does with what it reads from its pipes.
#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "collectives/group_operation.h"
#include "collectives/mailbox.h"

namespace stretto::detail {
namespace {

using enum Envelope::Kind;

bool wants(const Letter& letter, int peer, int tag) {
  return letter.call->tag == tag && (letter.peer == peer || letter.peer == kAnySource);
}

bool fits(const Call& call, const Envelope::Face& face, bool loose_dtypes) {
  const DType dtype = call.signature.dtype;
  return call.out.count == face.count &&
         (dtype == face.dtype || (loose_dtypes && size_of(dtype) == size_of(face.dtype)));
}

}  // namespace

bool Mailbox::receive_at_once(Link& link, const Call& call, std::size_t bytes) {
  const Envelope* envelope = nullptr;
  const auto arrived = [&] { return (envelope = link.inlet.peek()) != nullptr; };
  if (any_source_ > 0 || !early_.empty() || !link.inlet.is_open() ||
      !spin_briefly(members_.runtime().crowding(), arrived)) {
    return false;
  }
  const Envelope::Face& face = envelope->face;
  if (face.kind != kEager || face.tag != call.tag || face.bytes != bytes ||
      !fits(call, face, false)) {
    return false;
  }
  copy_bytes(call.out.data, link.inlet.piece(*envelope), bytes);
  link.inlet.pop();
  return true;
}

void Mailbox::post_receive(Letter& letter) {
  const auto message = std::ranges::find_if(
      early_, [&](const Early& early) { return wants(letter, early.peer, early.face.tag); });
  if (message == early_.end()) return posted_.push_back(&letter);
  match(letter, *message);
  if (message->face.kind == kEager && !fill(letter, message->data.data(), message->data.size())) {
    links_[message->peer]->filling = &letter;
  }
  early_.erase(message);
}

void Mailbox::on_envelope(Link& link, int peer, const Envelope& envelope) {
  const Envelope::Face& face = envelope.face;
  const std::byte* piece = link.inlet.piece(envelope);
  if (face.kind == kAccept || face.kind == kTaken) {
    on_reply(link, face);
  } else if (face.kind == kData) {
    if (fill(*link.awaiting_data.front(), piece, face.bytes)) link.awaiting_data.pop_front();
  } else if (face.kind != kEagerMore) {
    on_announcement(link, {.peer = peer, .face = face, .offer = envelope.number.load()}, piece);
  } else if (link.filling != nullptr) {
    fill(*link.filling, piece, face.bytes);
  } else {
    link.filling_early->data.insert(link.filling_early->data.end(), piece, piece + face.bytes);
  }
}

void Mailbox::on_announcement(Link& link, Early message, const std::byte* piece) {
  const Envelope::Face face = message.face;
  if (face.kind == kExposed) std::memcpy(&message.offset, piece, sizeof(Offset));
  const auto receive = std::ranges::find_if(
      posted_, [&](const Letter* letter) { return wants(*letter, message.peer, face.tag); });
  if (receive == posted_.end()) {
    Early& early = early_.emplace_back(std::move(message));
    if (face.kind != kEager) return;
    early.data.assign(piece, piece + face.bytes);
    link.filling = nullptr;
    link.filling_early = &early;
    return;
  }
  Letter& letter = **receive;
  posted_.erase(receive);
  match(letter, message);
  if (face.kind == kEager && !fill(letter, piece, face.bytes)) link.filling = &letter;
}

void Mailbox::match(Letter& letter, const Early& message) {
  const Call& call = *letter.call;
  const Envelope::Face& face = message.face;
  if (!fits(call, face, members_.loose_dtypes())) {
    const Signature send = {.op = Op::kSend, .dtype = face.dtype, .root = members_.rank()};
    throw members_.fail(
        Error(ErrorKind::kMismatch,
              cat(where(letter), ": rank ", members_.global(members_.rank()), " called ",
                  describe(members_.global(call.signature), call.out.count, call.tag),
                  ", but rank ", members_.global(message.peer), " called ",
                  describe(members_.global(send), face.count, face.tag))));
  }
  Link& link = *links_[message.peer];
  if (std::exchange(letter.peer, message.peer) == kAnySource) {
    --any_source_;
    ++link.pending;
  }
  letter.offer = message.offer;
  if (face.kind == kOffer) link.owing_reply.push_back(&letter);
  if (face.kind == kExposed) {
    letter.exposed = members_[message.peer].process->mapping().at(message.offset);
    link.reading_in_place.push_back(&letter);
  }
}

// Returns whether the letter is now complete.
bool Mailbox::fill(Letter& letter, const std::byte* piece, std::size_t bytes) {
  if (letter.bytes >= members_.tuning().uncached) {
    members_.splitter().copy(letter.data + letter.moved, piece, bytes, filling_);
  } else {
    members_.splitter().copy(letter.data + letter.moved, piece, bytes);
  }
  letter.moved += bytes;
  if (letter.moved == letter.bytes) finish(letter);
  return letter.done;
}

void Mailbox::read_in_place(Link& link) {
  Letter& letter = *link.reading_in_place.front();
  const std::size_t bytes = std::min(letter.bytes - letter.moved, members_.tuning().chunk);
  members_.splitter().copy(letter.data + letter.moved, letter.exposed + letter.moved, bytes);
  letter.moved += bytes;
  if (letter.moved < letter.bytes) return;
  // A sender that has given up has its buffer back, and may have changed it.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (members_.gone(letter.peer)) {
    throw lose_ranks(members_, where(letter), *letter.call, {letter.peer});
  }
  link.reading_in_place.pop_front();
  link.owing_reply.push_back(&letter);
}

}  // namespace stretto::detail
