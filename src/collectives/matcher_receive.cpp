// What a matcher does with what it reads from its pipes.
#include <algorithm>
#include <cstring>

#include "base/errors.h"
#include "collectives/matcher.h"
#include "collectives/supervised_call.h"

namespace stretto::detail {
namespace {

using enum Envelope::Kind;

bool wants(const P2pRequest& request, int peer, int tag) {
  return request.call->tag == tag && (request.peer == peer || request.peer == kAnySource);
}

bool fits(const Call& call, const Envelope::PacketHeader& face, bool loose_dtypes) {
  const DType dtype = call.signature.dtype;
  return call.out.count == face.count &&
         (dtype == face.dtype || (loose_dtypes && size_of(dtype) == size_of(face.dtype)));
}

}  // namespace

bool Matcher::receive_at_once(Link& link, const Call& call, std::size_t bytes) {
  const Envelope* envelope = nullptr;
  const auto arrived = [&] { return (envelope = link.reader.peek()) != nullptr; };
  if (any_source_ > 0 || !early_.empty() || !link.reader.is_open() ||
      !spin_briefly(members_.runtime().oversubscription(), arrived)) {
    return false;
  }
  const Envelope::PacketHeader& face = envelope->face;
  if (face.kind != kEager || face.tag != call.tag || face.bytes != bytes ||
      !fits(call, face, false)) {
    return false;
  }
  copy_bytes(call.out.data, link.reader.segment(*envelope), bytes);
  link.reader.pop();
  return true;
}

void Matcher::post_receive(P2pRequest& request) {
  const auto message = std::ranges::find_if(
      early_, [&](const Unexpected& early) { return wants(request, early.peer, early.face.tag); });
  if (message == early_.end()) return posted_.push_back(&request);
  match(request, *message);
  if (message->face.kind == kEager && !fill(request, message->data.data(), message->data.size())) {
    links_[message->peer]->filling = &request;
  }
  early_.erase(message);
}

void Matcher::on_envelope(Link& link, int peer, const Envelope& envelope) {
  const Envelope::PacketHeader& face = envelope.face;
  const std::byte* segment = link.reader.segment(envelope);
  if (face.kind == kCts || face.kind == kFin) {
    on_reply(link, face);
  } else if (face.kind == kData) {
    if (fill(*link.awaiting_data.front(), segment, face.bytes)) link.awaiting_data.pop_front();
  } else if (face.kind != kEagerMore) {
    on_announcement(link, {.peer = peer, .face = face, .offer = envelope.number.load()}, segment);
  } else if (link.filling != nullptr) {
    fill(*link.filling, segment, face.bytes);
  } else {
    link.filling_early->data.insert(link.filling_early->data.end(), segment, segment + face.bytes);
  }
}

void Matcher::on_announcement(Link& link, Unexpected message, const std::byte* segment) {
  const Envelope::PacketHeader face = message.face;
  if (face.kind == kRtsZeroCopy) std::memcpy(&message.offset, segment, sizeof(Offset));
  const auto receive = std::ranges::find_if(
      posted_, [&](const P2pRequest* request) { return wants(*request, message.peer, face.tag); });
  if (receive == posted_.end()) {
    Unexpected& early = early_.emplace_back(std::move(message));
    if (face.kind != kEager) return;
    early.data.assign(segment, segment + face.bytes);
    link.filling = nullptr;
    link.filling_early = &early;
    return;
  }
  P2pRequest& request = **receive;
  posted_.erase(receive);
  match(request, message);
  if (face.kind == kEager && !fill(request, segment, face.bytes)) link.filling = &request;
}

void Matcher::match(P2pRequest& request, const Unexpected& message) {
  const Call& call = *request.call;
  const Envelope::PacketHeader& face = message.face;
  if (!fits(call, face, members_.loose_dtypes())) {
    const Signature send = {.op = Op::kSend, .dtype = face.dtype, .root = members_.rank()};
    throw members_.fail(
        Error(ErrorKind::kMismatch,
              cat(where(request), ": rank ", members_.global(members_.rank()), " called ",
                  describe(members_.global(call.signature), call.out.count, call.tag),
                  ", but rank ", members_.global(message.peer), " called ",
                  describe(members_.global(send), face.count, face.tag))));
  }
  Link& link = *links_[message.peer];
  if (std::exchange(request.peer, message.peer) == kAnySource) {
    --any_source_;
    ++link.pending;
  }
  request.offer = message.offer;
  if (face.kind == kRts) link.owing_reply.push_back(&request);
  if (face.kind == kRtsZeroCopy) {
    request.exposed = members_[message.peer].process->mapping().at(message.offset);
    link.reading_zero_copy.push_back(&request);
  }
}

// Returns whether the request is now complete.
bool Matcher::fill(P2pRequest& request, const std::byte* segment, std::size_t bytes) {
  if (request.bytes >= members_.tuning().uncached) {
    members_.kernels().copy(request.data + request.moved, segment, bytes, filling_);
  } else {
    members_.kernels().copy(request.data + request.moved, segment, bytes);
  }
  request.moved += bytes;
  if (request.moved == request.bytes) finish(request);
  return request.done;
}

void Matcher::read_zero_copy(Link& link) {
  P2pRequest& request = *link.reading_zero_copy.front();
  const std::size_t bytes = std::min(request.bytes - request.moved, members_.tuning().chunk);
  members_.kernels().copy(request.data + request.moved, request.exposed + request.moved, bytes);
  request.moved += bytes;
  if (request.moved < request.bytes) return;
  // A sender that has given up has its buffer back, and may have changed it.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (members_.gone(request.peer)) {
    throw lose_ranks(members_, where(request), *request.call, {request.peer});
  }
  link.reading_zero_copy.pop_front();
  link.owing_reply.push_back(&request);
}

}  // namespace stretto::detail
