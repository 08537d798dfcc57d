#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "transport/net/net_transport.h"

namespace stretto::detail {

// The Link to a rank on another host. Each packet is one message of the network's.
class NetLink final : public Link {
 public:
  NetLink(NetTransport& transport, int peer, const Tuning& tuning)
      : Link(tuning.min_chunk, /*sends_at_once=*/false),
        transport_(transport),
        peer_(peer),
        chunk_bytes_(tuning.max_chunk) {}

  bool peer_is_active() override { return transport_.is_active(peer_); }

  std::size_t fragment_bytes(std::size_t /*message_bytes*/) const override { return chunk_bytes_; }

  bool try_send(const PacketHeader& header, const void* payload) override {
    if (sends_->pending_bytes.load() > kChunksAhead * chunk_bytes_) return false;
    transport_.send(peer_, {.channel = MatchKey::kPacket},
                    NetBuffer::of(header, payload, header.bytes), sends_);
    return true;
  }

  std::uint64_t completed_sends() const override { return sends_->succeeded.load(); }

  Packet peek() override {
    // The version spares a poller the transport's mutex while nothing arrives.
    const std::uint64_t version = transport_.network()->version();
    if (!front_ && empty_at_version_ != version) front_ = transport_.take_packet(peer_);
    if (!front_) {
      empty_at_version_ = version;
      return {};
    }
    return {reinterpret_cast<const PacketHeader*>(front_->data()),
            front_->data() + sizeof(PacketHeader)};
  }

  void pop() override { front_.reset(); }

 private:
  static constexpr std::size_t kChunksAhead = 8;

  NetTransport& transport_;
  int peer_;
  std::size_t chunk_bytes_;
  std::shared_ptr<SendCounter> sends_ = std::make_shared<SendCounter>();
  std::optional<NetBuffer> front_;
  std::optional<std::uint64_t> empty_at_version_;
};

}  // namespace stretto::detail
