#include "transport/net/network.h"

#include <algorithm>
#include <stdexcept>

#include "base/text.h"

namespace stretto::detail {
namespace {

// The news that a receive has been posted queues behind whatever else its rank is sending, so a
// link stays busy only if enough are posted ahead. Pages that no frame has needed take no memory.
constexpr int frames_posted(int ranks) { return std::clamp(256 / ranks, 4, 32); }

}  // namespace

Network::Network(Doorbell& bell, std::unique_ptr<NetEngine> engine, int address, int size)
    : bell_(bell), address_(address), peers_(size), engine_(std::move(engine)) {}

Network::~Network() {
  say_farewell({.is_last = true});
  engine_->stop();
}

void Network::start() {
  engine_->start();
  const int size = static_cast<int>(peers_.size());
  for (int frame = 0; frame < frames_posted(size); ++frame) {
    for (int from = 0; from < size; ++from) {
      if (from != address_) post_frame(from, NetBuffer(sizeof(FrameHeader) + kFramePayloadBytes));
    }
  }
  started_ = true;
  engine_->before_finalize([this] { say_farewell({ExitState::kClean, true}); });
}

void Network::changed() {
  ++version_;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_.serve(bell_);
}

void Network::send(int to, const MatchKey& key, const NetBuffer& buffer,
                   const NetEngine::Done& done) {
  if (to == address_) {
    if (done) done(true);
    return deliver({to, key, buffer});
  }
  // All frames are made first, so that running out of memory cannot leave half a message sent.
  std::vector<NetBuffer> frames;
  for (std::size_t offset = 0; frames.empty() || offset < buffer.bytes();
       offset += kFramePayloadBytes) {
    frames.push_back(NetBuffer::of(FrameHeader{key, buffer.bytes()}, buffer.data() + offset,
                                   std::min(buffer.bytes() - offset, kFramePayloadBytes)));
  }
  const std::scoped_lock lock(peers_[to].sending);
  for (const NetBuffer& frame : frames) {
    const NetEngine::Done report = &frame == &frames.back() ? done : nullptr;
    engine_->send(to, {frame.data(), frame.bytes()}, [this, frame, report](bool ok) {
      if (!report) return;
      report(ok);
      changed();
    });
  }
}

void Network::post_frame(int from, const NetBuffer& frame) {
  engine_->receive(from, {frame.data(), frame.bytes()}, [this, from, frame](bool ok) {
    Peer& peer = peers_[from];
    if (ok && !peer.lost.load()) {
      try {
        on_frame(from, frame);
        return post_frame(from, frame);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // If either end has lacked the memory for a message, the connection is as good as lost.
      }
    }
    peer.lost.store(true);
    changed();
  });
}

void Network::on_frame(int from, const NetBuffer& frame) {
  const auto [key, message_bytes] = frame.head<FrameHeader>();
  Peer& peer = peers_[from];
  if (peer.partial_bytes == 0) peer.partial = NetBuffer(message_bytes);
  if (peer.partial.bytes() != message_bytes) throw std::length_error("a message was cut short");
  const std::size_t bytes = std::min(message_bytes - peer.partial_bytes, kFramePayloadBytes);
  peer.partial.put(peer.partial_bytes, frame.data() + sizeof(FrameHeader), bytes);
  peer.partial_bytes += bytes;
  if (peer.partial_bytes < message_bytes) return;
  peer.partial_bytes = 0;
  deliver({from, key, std::exchange(peer.partial, {})});
}

void Network::deliver(NetMessage message) {
  const MatchKey key = message.key;
  if (key.channel == MatchKey::kPing) return on_ping(message);
  if (key.channel == MatchKey::kPong) return on_pong(message);
  {
    const std::scoped_lock lock(groups_mutex_);
    if (const auto receiver = receivers_.find(key.group); receiver != receivers_.end()) {
      receiver->second(std::move(message));
    } else if (key.channel == MatchKey::kStatusRequest) {
      send(message.from, {key.group, MatchKey::kStatusReply, key.sequence}, {});
    } else if (!detached_.contains(key.group)) {
      early_[key.group].push_back(std::move(message));
    }
  }
  changed();
}

Network::Connection Network::connection_to(int address) const {
  const Peer& peer = peers_[address];
  // The farewell comes before the loss, so these are read in the opposite order.
  const bool lost = peer.lost.load();
  const bool said_last = peer.said_last.load();
  const ExitState announced = peer.announced.load();
  if (said_last || !lost) return {announced, !said_last};
  return {announced == ExitState::kRunning ? ExitState::kKilled : after_vanishing(announced),
          false};
}

std::uint64_t Network::next_group_key(const std::string& name, const std::vector<int>& addresses) {
  std::uint64_t hash = hash_of(name);
  for (const int address : addresses) hash = mix64(hash + address);
  const std::scoped_lock lock(groups_mutex_);
  const std::uint64_t epoch = next_epochs_[hash]++;
  return mix64(hash + epoch) | 1;
}

void Network::attach(std::uint64_t group, Receiver receiver) {
  const std::scoped_lock lock(groups_mutex_);
  if (auto early = early_.extract(group)) {
    for (NetMessage& message : early.mapped()) receiver(std::move(message));
  }
  receivers_[group] = std::move(receiver);
}

void Network::detach(std::uint64_t group) {
  const std::scoped_lock lock(groups_mutex_);
  receivers_.erase(group);
  detached_.insert(group);
}

}  // namespace stretto::detail
