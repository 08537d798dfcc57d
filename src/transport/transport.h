#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "call/call.h"
#include "shm/doorbell.h"
#include "stretto/types.h"
#include "transport/tuning.h"

namespace stretto::detail {

// The start of each packet that the Matcher sends.
struct PacketHeader {
  enum class Kind : std::uint8_t {
    kEager,        // Announces a message, and carries its first fragment.
    kEagerMore,    // Carries the next fragment of the last eager message.
    kRts,          // Ready to send: announces a message that waits in the sender's buffer.
    kRtsZeroCopy,  // The same, for a message that the receiver reads from there itself.
    kCts,          // Clear to send: the receive for the message whose id is `count` is posted.
    kData,         // Carries the next fragment of the oldest message that is clear to send.
    kFin,          // The receiver has read the zero-copy message whose id is `count`.
    kCredit,       // Returns `count` credits to the sender of eager messages.
  };

  Kind kind = Kind::kEager;
  DType dtype = DType::kUInt8;
  std::uint16_t site = 0;  // In an announcement, the index of the send's site.
  std::int32_t tag = 0;
  std::uint64_t count = 0;     // In an announcement or in kData, the whole message's elements.
  std::uint32_t bytes = 0;     // The size of this packet's payload.
  std::uint32_t position = 0;  // For the Link's own use.
};

struct Packet {
  explicit operator bool() const { return header != nullptr; }

  const PacketHeader* header = nullptr;
  const std::byte* payload = nullptr;
};

// A reliable, ordered stream of packets to one peer, and another from it. No method waits.
// One thread at a time uses it.
class Link {
 public:
  Link(std::size_t eager_bytes, bool sends_at_once)
      : eager_bytes(eager_bytes), sends_at_once(sends_at_once) {}
  virtual ~Link() = default;

  // Whether the peer is still in the group, and has not given up its calls.
  virtual bool peer_is_active() = 0;

  // The largest payload of a packet that is part of a message of this size.
  virtual std::size_t fragment_bytes(std::size_t message_bytes) const = 0;
  // Sends `header.bytes` bytes of payload. Returns false if there is no room yet. The payload of a
  // kData packet may be read until the packet has left this process, and any other is copied.
  virtual bool try_send(const PacketHeader& header, const void* payload) = 0;
  // The first so many packets that try_send accepted have all left this process.
  virtual std::uint64_t completed_sends() const = 0;
  // A hint that the next message may have this size.
  virtual void prefetch_for_send(std::size_t /*bytes*/) const {}

  // Announces the buffer of the message that has just been cleared to send. The link may write that
  // message's kData packets straight into it, and their payloads then point there.
  virtual void expect_data(std::span<std::byte> /*buffer*/, const BufferGuard* /*guard*/) {}
  // The next packet, if it has arrived. It stays valid until `pop`.
  virtual Packet peek() = 0;
  virtual void pop() = 0;

  // The text of a site that the peer has named in a packet.
  virtual SiteText peer_site(std::uint16_t index) = 0;

  // A handle with which the peer can read these bytes directly, if that is possible and worth it.
  virtual std::optional<std::uint64_t> expose(const std::byte* /*data*/, std::size_t /*bytes*/) {
    return std::nullopt;
  }
  // The address of what the peer has exposed.
  virtual const std::byte* resolve(std::uint64_t /*handle*/) { return nullptr; }

  // The largest message that is sent before its receive is posted. Both ends have the same.
  const std::size_t eager_bytes;
  // Whether a packet has left this process as soon as try_send returns.
  const bool sends_at_once;
};

// Moves a group's packets to some of its ranks: shared memory, or the network.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual bool reaches(int rank) const = 0;
  // At most once for each rank. The tuning must outlive the link.
  virtual std::unique_ptr<Link> open_link(int rank, const Tuning& tuning) = 0;
  // Asks that these sleepers be woken when a link has a new packet, or has room again, and then
  // fences.
  virtual void wake_on_packet(Sleepers who) = 0;
  // For when the group has failed: once this returns, no link touches a buffer of the program's.
  virtual void reclaim_buffers() {}
};

}  // namespace stretto::detail
