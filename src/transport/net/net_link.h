#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>

#include "transport/net/net_transport.h"

namespace stretto::detail {

// The Link to a rank on another host. Each packet is one message of the network's. The fragments of
// a rendezvous message go from the sender's buffer to the receiver's, and other packets are copied.
class NetLink final : public Link {
 public:
  NetLink(NetTransport& transport, int peer, const Tuning& tuning,
          std::shared_ptr<Transfers> transfers);

  bool peer_is_active() override { return transport_.is_active(peer_); }

  std::size_t fragment_bytes(std::size_t /*message_bytes*/) const override { return chunk_bytes_; }
  bool try_send(const PacketHeader& header, const void* payload) override;
  std::uint64_t completed_sends() const override { return transfers_->sent_in_order(); }

  void expect_data(std::span<std::byte> buffer, const BufferGuard* guard) override;
  Packet peek() override;
  void pop() override;
  SiteText peer_site(std::uint16_t index) override { return transport_.site_of(peer_, index); }

 private:
  NetTransport& transport_;
  int peer_;
  std::size_t chunk_bytes_;
  std::size_t max_unsent_bytes_;
  std::shared_ptr<Transfers> transfers_;

  // Both ends number the rendezvous messages in the order in which they are cleared to send.
  std::uint64_t messages_sent_ = 0;
  std::size_t bytes_sent_ = 0;  // Of the next of those messages.
  std::uint64_t messages_received_ = 0;
  std::deque<std::size_t> bytes_expected_;  // Of each of the next messages.

  std::set<std::uint16_t> sites_sent_ = {0};

  std::optional<NetMessage> front_;
  PacketHeader front_header_;
  std::optional<std::uint64_t> empty_at_version_;
};

}  // namespace stretto::detail
