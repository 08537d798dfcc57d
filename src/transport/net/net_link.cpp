#include "transport/net/net_link.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace stretto::detail {
namespace {

// The part of a PacketHeader that travels as MatchKey::step. Its count is MatchKey::sequence.
struct PackedHeader {
  PacketHeader::Kind kind;
  DType dtype;
  std::uint16_t site;
  std::int32_t tag;
};

// With few peers, each has a larger share of the memory for unexpected messages, so larger messages
// can do without a rendezvous.
std::size_t largest_eager_message(const Tuning& tuning, int ranks) {
  constexpr std::size_t kMessagesForEachRank = 32;
  return std::clamp(tuning.unexpected / kMessagesForEachRank / ranks, tuning.min_chunk,
                    tuning.max_chunk);
}

}  // namespace

NetLink::NetLink(NetTransport& transport, int peer, const Tuning& tuning,
                 std::shared_ptr<Transfers> transfers)
    : Link(largest_eager_message(tuning, transport.size()), /*sends_at_once=*/false),
      transport_(transport),
      peer_(peer),
      chunk_bytes_(tuning.max_chunk),
      max_unsent_bytes_(tuning.unsent),
      transfers_(std::move(transfers)) {
  transport.watch(peer);
}

bool NetLink::try_send(const PacketHeader& header, const void* payload) {
  if (transfers_->unsent_bytes() >= max_unsent_bytes_) return false;
  const NetBuffer borrowed =
      NetBuffer::borrowing(static_cast<const std::byte*>(payload), header.bytes);
  if (header.kind != PacketHeader::Kind::kData) {
    if (sites_sent_.insert(header.site).second) transport_.send_site(peer_, header.site);
    const PackedHeader packed = {header.kind, header.dtype, header.site, header.tag};
    const MatchKey key = {0, MatchKey::kPacket, header.count, std::bit_cast<std::uint64_t>(packed)};
    transport_.send(peer_, key, transport_.copy_if_lent(borrowed), transfers_);
    return true;
  }
  transport_.send(peer_, {0, MatchKey::kDataPacket, messages_sent_}, borrowed, transfers_,
                  bytes_sent_);
  bytes_sent_ += header.bytes;
  if (bytes_sent_ == header.count * size_of(header.dtype) || header.bytes == 0) {
    ++messages_sent_;
    bytes_sent_ = 0;
  }
  return true;
}

void NetLink::expect_data(std::span<std::byte> buffer, const BufferGuard* guard) {
  const std::uint64_t number = messages_received_ + bytes_expected_.size();
  bytes_expected_.push_back(buffer.size());
  transport_.post(peer_, {0, MatchKey::kDataPacket, number}, {buffer, guard, transfers_});
}

Packet NetLink::peek() {
  Network& network = *transport_.network();
  // While the network's version stays the same nothing has arrived, so the transport's mutex need
  // not be taken.
  if (!front_ && empty_at_version_ == network.version()) network.poll();
  const std::uint64_t version = network.version();
  if (!front_ && empty_at_version_ != version) front_ = transport_.take_packet(peer_);
  if (!front_) {
    empty_at_version_ = version;
    return {};
  }
  const auto bytes = static_cast<std::uint32_t>(front_->buffer.bytes());
  if (front_->key.channel == MatchKey::kDataPacket) {
    front_header_ = {.kind = PacketHeader::Kind::kData, .bytes = bytes};
  } else {
    const auto packed = std::bit_cast<PackedHeader>(front_->key.step);
    front_header_ = {packed.kind, packed.dtype,         packed.site,
                     packed.tag,  front_->key.sequence, bytes};
  }
  return {&front_header_, front_->buffer.data()};
}

void NetLink::pop() {
  front_.reset();
  if (front_header_.kind != PacketHeader::Kind::kData) return;
  bytes_expected_.front() -= front_header_.bytes;
  if (bytes_expected_.front() > 0) return;
  bytes_expected_.pop_front();
  transport_.unpost(peer_, {0, MatchKey::kDataPacket, messages_received_++});
}

}  // namespace stretto::detail
