#include "transport/shm/ring.h"

#include <algorithm>
#include <new>
#include <utility>

#include "kernels/copy.h"

namespace stretto::detail {
namespace {

std::size_t ring_block_bytes() { return round_up(sizeof(RingBlock), page_bytes()); }

}  // namespace

RingLink::RingLink(ShmTransport& transport, int peer)
    : Link(transport.tuning().eager, /*sends_at_once=*/true),
      transport_(transport),
      tuning_(transport.tuning()),
      peer_rank_(peer),
      peer_(transport.peers()[peer]) {}

// The caller has changed what the peer may be waiting for.
void RingLink::wake_peer() const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  peer_.block->wake_on_packet.serve(peer_.process->doorbell());
}

void RingLink::open_outbound() {
  const std::size_t block_bytes = ring_block_bytes();
  const Offset offset = transport_.peers().allocate(block_bytes + tuning_.ring, block_bytes);
  out_.head_after_slot.resize(RingBlock::kSlots);
  out_.bytes = LazyRange(own_arena(), offset + block_bytes, tuning_.ring);
  out_.block = new (own_arena().at(offset)) RingBlock;
  peer_.block->slot(transport_.group().rank()).ring.store(offset);
}

// Whether there is a free slot, and whether the ring's bytes are free up to `end`.
bool RingLink::has_room(std::uint64_t end) {
  const auto fits = [&] {
    return out_.sent - out_.consumed < RingBlock::kSlots && end - out_.tail <= tuning_.ring;
  };
  if (fits()) return true;
  if (!out_.block->starved.load()) out_.block->starved.store(true);
  const std::uint64_t consumed = out_.block->consumed.load();
  if (std::exchange(out_.consumed, consumed) != consumed) {
    out_.tail = out_.head_after_slot[consumed % RingBlock::kSlots];
  }
  if (!fits()) return false;
  out_.block->starved.store(false, std::memory_order_relaxed);
  return true;
}

bool RingLink::try_send(const PacketHeader& header, const void* payload) {
  if (out_.block == nullptr) open_outbound();
  const bool is_inline = header.bytes <= RingSlot::kInlineBytes;
  const std::size_t ring_bytes = tuning_.ring;  // A power of two.
  const std::size_t room = is_inline ? 0 : round_up(header.bytes, kCacheLineBytes);
  std::uint64_t start = out_.head;
  if ((start & (ring_bytes - 1)) + room > ring_bytes) start = round_up(start, ring_bytes);
  if (!has_room(start + room)) return false;

  const std::uint32_t position = start & (ring_bytes - 1);
  RingSlot& slot = out_.block->slots[(out_.sent + 1) % RingBlock::kSlots];
  std::byte* const to =
      is_inline ? slot.payload.data() : out_.bytes.for_writing(position + room) + position;
  const auto* const from = static_cast<const std::byte*>(payload);
  if (header.kind == PacketHeader::Kind::kData) {
    transport_.kernels().copy(to, from, header.bytes, out_.bypass);
  } else {
    transport_.kernels().copy(to, from, header.bytes);
  }
  slot.header = {header.kind,  header.dtype, header.site, header.tag,
                 header.count, header.bytes, position};
  slot.number.store(++out_.sent, std::memory_order_release);
  out_.head = start + room;
  out_.head_after_slot[out_.sent % RingBlock::kSlots] = out_.head;
  wake_peer();
  return true;
}

// Starts taking back the cache lines that the next message would be written to.
void RingLink::prefetch_for_send(std::size_t bytes) const {
  if (bytes <= RingSlot::kInlineBytes) return;
  const std::size_t position = out_.head & (tuning_.ring - 1);
  prefetch_for_writing(out_.bytes.data() + position,
                       std::min({bytes, tuning_.ring / 4, tuning_.ring - position}));
}

bool RingLink::open_inbound() {
  const Offset offset = transport_.peers().own().slot(peer_rank_).ring.load();
  if (offset == 0) return false;
  Mapping& arena = peer_.process->mapping();
  in_.bytes = arena.at(offset + ring_block_bytes());
  in_.block = arena.at<RingBlock>(offset);
  return true;
}

Packet RingLink::peek() {
  if (in_.block == nullptr && !open_inbound()) return {};
  const RingSlot& slot = in_.block->slots[(in_.consumed + 1) % RingBlock::kSlots];
  if (slot.number.load(std::memory_order_acquire) != in_.consumed + 1) return {};
  const bool is_inline = slot.header.bytes <= RingSlot::kInlineBytes;
  return {&slot.header, is_inline ? slot.payload.data() : in_.bytes + slot.header.position};
}

void RingLink::pop() {
  in_.block->consumed.store(++in_.consumed);
  if (in_.block->starved.load()) wake_peer();
}

std::optional<std::uint64_t> RingLink::expose(const std::byte* data, std::size_t bytes) {
  return bytes >= tuning_.zero_copy ? own_arena().find(data, bytes) : std::nullopt;
}

}  // namespace stretto::detail
