#include "collectives/ring.h"

#include <algorithm>
#include <new>

namespace stretto::detail {
namespace {

std::size_t block_bytes() { return round_up(sizeof(RingBlock), page_bytes()); }

void wake(const Member& member) { member.block->mail.serve(member.process->doorbell()); }

}  // namespace

void RingWriter::open() {
  const std::size_t ring_bytes = members_.tuning().ring;
  const Offset offset = members_.allocate(block_bytes() + ring_bytes, block_bytes());
  Mapping& arena = members_[members_.rank()].process->mapping();
  ends_.resize(RingBlock::kEnvelopes);
  ring_ = LazyRange(arena, offset + block_bytes(), ring_bytes);
  block_ = new (arena.at(offset)) RingBlock;
  members_[peer_].block->slot(members_.rank()).pipe.store(offset);
}

bool RingWriter::has_room(std::uint64_t end) {
  const auto fits = [&] {
    return sent_ - taken_ < RingBlock::kEnvelopes && end - tail_ <= members_.tuning().ring;
  };
  if (fits()) return true;
  if (!block_->starved.load()) block_->starved.store(true);
  const std::uint64_t taken = block_->taken.load();
  if (std::exchange(taken_, taken) != taken) tail_ = ends_[taken % RingBlock::kEnvelopes];
  if (!fits()) return false;
  block_->starved.store(false, std::memory_order_relaxed);
  return true;
}

bool RingWriter::try_send(Envelope::PacketHeader face, const void* data) {
  if (block_ == nullptr) open();
  const bool inside = face.bytes <= Envelope::kPayloadBytes;
  const std::size_t ring_bytes = members_.tuning().ring;  // A power of two.
  const std::size_t room = inside ? 0 : round_up(face.bytes, kCacheLineBytes);
  std::uint64_t start = head_;
  if ((start & (ring_bytes - 1)) + room > ring_bytes) start = round_up(start, ring_bytes);
  if (!has_room(start + room)) return false;

  face.at = start & (ring_bytes - 1);
  Envelope& envelope = block_->envelopes[(sent_ + 1) % RingBlock::kEnvelopes];
  std::byte* segment =
      inside ? envelope.payload.data() : ring_.for_writing(face.at + room) + face.at;
  const auto* const from = static_cast<const std::byte*>(data);
  if (face.kind == Envelope::Kind::kData) {
    members_.kernels().copy(segment, from, face.bytes, bypass_);
  } else {
    members_.kernels().copy(segment, from, face.bytes);
  }
  envelope.face = face;
  envelope.number.store(++sent_, std::memory_order_release);
  ends_[sent_ % RingBlock::kEnvelopes] = head_ = start + room;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake(members_[peer_]);
  return true;
}

void RingWriter::prepare(std::size_t bytes) const {
  if (bytes <= Envelope::kPayloadBytes) return;
  const std::size_t ring_bytes = members_.tuning().ring;
  const std::size_t at = head_ & (ring_bytes - 1);
  prefetch_for_writing(ring_.data() + at, std::min({bytes, ring_bytes / 4, ring_bytes - at}));
}

bool RingReader::open() {
  const Offset offset = members_.own().slot(peer_).pipe.load();
  if (offset == 0) return false;
  Mapping& arena = members_[peer_].process->mapping();
  ring_ = arena.at(offset + block_bytes());
  block_ = arena.at<RingBlock>(offset);
  return true;
}

void RingReader::pop() {
  block_->taken.store(++taken_);
  if (!block_->starved.load()) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake(members_[peer_]);
}

}  // namespace stretto::detail
