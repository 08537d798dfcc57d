#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/bypass.h"
#include "transport/shm/shm_transport.h"

namespace stretto::detail {

// One packet in a ring. A payload that does not fit here is in the ring's bytes, at the header's
// `position`. A slot is two adjacent cache lines, since CPUs fetch the second along with the first.
struct alignas(kFalseSharingBytes) RingSlot {
  static constexpr std::size_t kInlineBytes = 96;

  std::atomic<std::uint64_t> number = 0;
  PacketHeader header;
  std::array<std::byte, kInlineBytes> payload{};
};
static_assert(sizeof(RingSlot) == kFalseSharingBytes);

// The queue from one sender to one receiver, in the sender's arena: a ring of slots, and after this
// block a ring of bytes. It outlives the sender, so a packet is delivered once it has been written.
//
// The sender fills a slot and its payload, then stores the slot's number with release. The receiver
// waits for exactly the next number with acquire, reads, and stores `consumed` with release. The
// sender reuses a slot, or its payload's bytes, only after loading with acquire a `consumed` that
// covers it. A sender that finds no room sets `starved` and looks again; the receiver looks at
// `starved` after each store. Those four accesses are seq_cst, so one of the two sees the other.
struct RingBlock {
  static constexpr std::size_t kSlots = 64;

  alignas(kFalseSharingBytes) std::atomic<std::uint64_t> consumed = 0;
  alignas(kFalseSharingBytes) std::atomic<bool> starved = false;
  alignas(kFalseSharingBytes) std::array<RingSlot, kSlots> slots;
};

// The Link to a rank on this host: a ring in each direction, which its sender makes on first use.
class RingLink final : public Link {
 public:
  RingLink(ShmTransport& transport, int peer);

  bool peer_is_active() override { return peer_.is_active(); }

  std::size_t fragment_bytes(std::size_t message_bytes) const override {
    return tuning_.step(message_bytes, tuning_.ring / 4);
  }
  bool try_send(const PacketHeader& header, const void* payload) override;
  std::uint64_t completed_sends() const override { return out_.sent; }
  void prefetch_for_send(std::size_t bytes) const override;

  Packet peek() override;
  void pop() override;
  SiteText peer_site(std::uint16_t index) override { return read_site(*peer_.process, index); }

  std::optional<std::uint64_t> expose(const std::byte* data, std::size_t bytes) override;
  const std::byte* resolve(std::uint64_t handle) override {
    return peer_.process->mapping().at(handle);
  }

 private:
  struct Outbound {
    RingBlock* block = nullptr;
    LazyRange bytes;
    std::uint64_t sent = 0;
    std::uint64_t consumed = 0;  // The last value that was loaded from the block.
    // These count bytes and never wrap. A position in the ring is such a count modulo its size.
    std::uint64_t head = 0;
    std::uint64_t tail = 0;
    std::vector<std::uint64_t> head_after_slot;
    Bypass bypass;
  };

  struct Inbound {
    RingBlock* block = nullptr;
    const std::byte* bytes = nullptr;
    std::uint64_t consumed = 0;
  };

  Mapping& own_arena() const { return transport_.runtime().endpoint().self()->mapping(); }
  void open_outbound();
  bool open_inbound();
  bool has_room(std::uint64_t end);
  void wake_peer() const;

  ShmTransport& transport_;
  const Tuning& tuning_;
  int peer_rank_;
  const ShmPeer& peer_;
  Outbound out_;
  Inbound in_;
};

}  // namespace stretto::detail
