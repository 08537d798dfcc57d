#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "collectives/group_state.h"

namespace stretto::detail {

struct alignas(kCacheLineBytes) Envelope {
  static constexpr std::size_t kPayloadBytes = 32;

  enum class Kind : std::uint8_t {
    kEager,        // Announces a message, and carries its first segment.
    kEagerMore,    // The next segment of the last eager message.
    kRts,          // Announces a message that waits in the sender's buffer. Its id is `number`.
    kRtsZeroCopy,  // The same, for the receiver to read in place. The payload is its Offset.
    kCts,          // The receiver is ready for the offer whose id is `count`.
    kData,         // The next segment of the oldest accepted offer.
    kFin,          // The receiver has read the exposed message whose id is `count`.
  };

  // All but the payload.
  struct PacketHeader {
    Kind kind = Kind::kEager;
    DType dtype = DType::kUInt8;
    std::int32_t tag = 0;
    std::uint64_t count = 0;
    std::uint32_t bytes = 0;  // Of the segment, which is in the payload if it fits,
    std::uint32_t at = 0;     // and otherwise here in the ring.
  };

  std::atomic<std::uint64_t> number = 0;
  PacketHeader face;
  std::array<std::byte, kPayloadBytes> payload{};
};
static_assert(sizeof(Envelope) == kCacheLineBytes);

// The way from one sender to one receiver, in the sender's arena: a ring of envelopes, and after
// this block a ring of bytes.
//
// The sender fills an envelope and its segment, then stores the envelope's number with release. The
// receiver waits for exactly the next number with acquire, reads, and stores `taken` with release.
// The sender reuses an envelope, or its segment's bytes, only after loading with acquire a `taken`
// that covers it. A sender that finds no room sets `starved` and looks again; the receiver looks at
// `starved` after each store. Those four accesses are seq_cst, so one of the two sees the other.
struct RingBlock {
  static constexpr std::size_t kEnvelopes = 64;

  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> taken = 0;
  alignas(kFalseSharingBytes) std::atomic<bool> starved = false;
  alignas(kFalseSharingBytes) std::array<Envelope, kEnvelopes> envelopes;
};

// The sender's end. It makes the pipe when it first sends.
class RingWriter {
 public:
  RingWriter(GroupState& members, int peer) : members_(members), peer_(peer) {}

  // Sends `face` with `face.bytes` bytes of data; false if there is no room yet.
  bool try_send(Envelope::PacketHeader face, const void* data);
  // Starts taking back the lines that a next message of this size would be written to.
  void prepare(std::size_t bytes) const;
  // The number of the last envelope sent.
  std::uint64_t sent() const { return sent_; }

 private:
  void open();
  bool has_room(std::uint64_t end);

  GroupState& members_;
  int peer_;
  RingBlock* block_ = nullptr;
  LazyRange ring_;
  std::uint64_t sent_ = 0;
  std::uint64_t taken_ = 0;
  // Positions in the endless sequence of bytes that the ring is a window on.
  std::uint64_t head_ = 0;
  std::uint64_t tail_ = 0;
  std::vector<std::uint64_t> ends_;  // The head after each envelope.
  Bypass bypass_;
};

// The receiver's end.
class RingReader {
 public:
  RingReader(GroupState& members, int peer) : members_(members), peer_(peer) {}

  bool is_open() const { return block_ != nullptr; }
  // The next envelope, if it has come.
  const Envelope* peek() {
    if (block_ == nullptr && !open()) return nullptr;
    const Envelope& next = block_->envelopes[(taken_ + 1) % RingBlock::kEnvelopes];
    return next.number.load(std::memory_order_acquire) == taken_ + 1 ? &next : nullptr;
  }
  const std::byte* segment(const Envelope& envelope) const {
    const bool inside = envelope.face.bytes <= Envelope::kPayloadBytes;
    return inside ? envelope.payload.data() : ring_ + envelope.face.at;
  }
  void pop();

 private:
  bool open();

  GroupState& members_;
  int peer_;
  RingBlock* block_ = nullptr;
  const std::byte* ring_ = nullptr;
  std::uint64_t taken_ = 0;
};

}  // namespace stretto::detail
