#include "hosts/network.h"

#include <thread>

#include "sched/communicator.h"

namespace stretto::detail {
namespace {

constexpr int kFrameTag = 0;
constexpr int kLongTag = 1;
// The news that a receive has been posted queues behind whatever else its rank is sending, so a
// link stays busy only if enough are posted ahead. Pages that no frame has needed take no memory.
constexpr int frames_posted(int ranks) { return std::clamp(256 / ranks, 4, 32); }

constexpr std::uint64_t kLastPing = 256;  // In a ping's step, beside the ExitState.
constexpr auto kPingPause = std::chrono::microseconds(50);

}  // namespace

Network::Network(Doorbell& bell, std::unique_ptr<NetEngine> engine, int address, int size)
    : bell_(bell), address_(address), links_(size), engine_(std::move(engine)) {
  try {
    for (int frame = 0; frame < frames_posted(size) * size; ++frame) {
      if (frame % size != address)
        await_frame(frame % size, NetBuffer(sizeof(Frame) + kFramedBytes));
    }
  } catch (...) {
    stop();
    throw;
  }
  engine_->before_end([this] { announce(ExitState::kClean, true); });
}

Network::~Network() {
  announce(ExitState::kClean, true);
  stop();
}

void Network::changed() {
  ++version_;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_.serve(bell_);
}

void Network::send(int to, const MatchKey& key, const NetBuffer& buffer,
                   const std::shared_ptr<Outbox>& outbox) {
  if (to == address_) return deliver({to, key, buffer});
  const auto post = [&](int tag, const NetBuffer& bytes, bool is_last) {
    engine_->send(to, tag, {bytes.data(), bytes.bytes()}, [this, bytes, outbox, is_last](bool ok) {
      if (!outbox || !is_last) return;
      if (!ok) outbox->lost.store(true);
      --outbox->unsent;
      changed();
    });
  };
  const bool framed = buffer.bytes() <= kFramedBytes;
  const NetBuffer frame =
      NetBuffer::of(Frame{key, buffer.bytes()}, buffer.data(), framed ? buffer.bytes() : 0);
  if (outbox) ++outbox->unsent;
  const std::scoped_lock lock(links_[to].sending);
  post(kFrameTag, frame, framed);
  if (!framed) post(kLongTag, buffer, true);
}

void Network::await_frame(int from, const NetBuffer& frame_buffer) {
  engine_->receive(from, kFrameTag, {frame_buffer.data(), frame_buffer.bytes()},
                   [this, from, frame_buffer](bool ok) {
                     try {
                       if (ok) read_frame(from, frame_buffer);
                       if (ok) return await_frame(from, frame_buffer);
                     } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
                       // Without memory, it is lost too.
                     }
                     links_[from].lost.store(true);
                     changed();
                   });
}

void Network::read_frame(int from, const NetBuffer& frame_buffer) {
  const auto [key, bytes] = frame_buffer.head<Frame>();
  if (bytes <= kFramedBytes)
    return deliver({from, key, {frame_buffer.data() + sizeof(Frame), bytes}});
  const Message message = {from, key, NetBuffer(bytes)};
  ++links_[from].arriving;
  engine_->receive(from, kLongTag, {message.buffer.data(), bytes}, [this, message](bool ok) {
    if (ok) deliver(message);
    --links_[message.from].arriving;
  });
}

void Network::deliver(Message message) {
  const auto& [from, key, buffer] = message;
  if (key.channel == MatchKey::kPing) {
    if (key.step != 0) links_[from].end.store(static_cast<ExitState>(key.step & ~kLastPing));
    send(from, {0, MatchKey::kPong, key.serial}, NetBuffer::of(time_on(CLOCK_REALTIME)));
    if ((key.step & kLastPing) == 0) return;
    links_[from].lost.store(true);
    return changed();
  }
  if (key.channel == MatchKey::kPong)
    message.buffer = NetBuffer::of(std::array{buffer.head<Duration>(), time_on(CLOCK_REALTIME)});
  if (key.channel == MatchKey::kNotice) {
    notify(message);
  } else if (const std::scoped_lock lock(mutex_); !forgotten_.contains(key.group)) {
    key.channel == MatchKey::kMail ? mail_[key.group].push_back(message)
                                   : void(inbox_[{key, from}] = buffer);
  }
  changed();
}

void Network::notify(const Message& notice) {
  const std::uint64_t group = notice.key.group;
  const std::scoped_lock lock(listening_);
  if (const auto listener = listeners_.find(group); listener != listeners_.end())
    return listener->second(notice);
  if (static_cast<ControlMessage>(notice.key.serial) == ControlMessage::kQuestion) {
    send(notice.from, {group, MatchKey::kAnswer, notice.key.step}, {});
  } else if (!forgotten_.contains(group)) {
    unheard_[group].push_back(notice);
  }
}

std::optional<NetBuffer> Network::take(int from, const MatchKey& key) {
  const std::scoped_lock lock(mutex_);
  auto found = inbox_.extract({key, from});
  return found ? std::optional(std::move(found.mapped())) : std::nullopt;
}

std::deque<Network::Message> Network::take_mail(std::uint64_t group) {
  const std::scoped_lock lock(mutex_);
  auto found = mail_.extract(group);
  return found ? std::move(found.mapped()) : std::deque<Message>();
}

Network::Peer Network::peer(int address) {
  const Link& link = links_[address];
  const bool lost = link.lost.load();
  return {link.end.load(), lost, link.arriving.load() == 0};
}

std::uint64_t Network::next_key(const std::string& name, const std::vector<int>& addresses) {
  std::uint64_t key = hash_of(name);
  for (const int address : addresses) key = mix64(key + address);
  const std::scoped_lock lock(mutex_);
  return mix64(key + groups_made_[key]++) | 1;
}

void Network::listen(std::uint64_t group, Listener listener) {
  const std::scoped_lock lock(listening_);
  if (const auto early = unheard_.extract(group)) std::ranges::for_each(early.mapped(), listener);
  listeners_[group] = std::move(listener);
}

void Network::forget(std::uint64_t group) {
  const std::scoped_lock lock(listening_, mutex_);
  listeners_.erase(group);
  forgotten_.insert(group);
  mail_.erase(group);
  std::erase_if(inbox_, [&](const auto& item) { return item.first.first.group == group; });
}

std::optional<NetBuffer> Network::await_pong(int from, std::uint64_t serial,
                                             Clock::time_point deadline) {
  for (;; std::this_thread::sleep_for(kPingPause)) {
    const bool last_look = links_[from].lost.load() || Clock::now() >= deadline;
    if (auto pong = take(from, {0, MatchKey::kPong, serial}); pong || last_look) return pong;
  }
}

// The quickest round trip is the most even one.
Duration Network::clock_offset(int peer) {
  Duration quickest = kForever;
  Duration offset{};
  const auto deadline = Clock::now() + kClosingGrace;
  for (int trip = 0; trip < 16; ++trip) {
    const std::uint64_t serial = ++pings_;
    const Duration sent = time_on(CLOCK_REALTIME);
    send(peer, {0, MatchKey::kPing, serial}, {});
    const auto pong = await_pong(peer, serial, deadline);
    if (!pong) break;
    const auto [theirs, back] = pong->head<std::array<Duration, 2>>();
    if (back - sent >= quickest) continue;
    quickest = back - sent;
    offset = theirs - (sent + quickest / 2);
  }
  return offset;
}

// Closing a socket that has unread bytes may destroy what is still on its way to the peer.
void Network::announce(ExitState end, bool last) {
  if (engine_->stopped() || (last ? said_last_.exchange(true) : said_last_.load())) return;
  const std::uint64_t serial = ++pings_;
  const auto deadline = Clock::now() + kClosingGrace;
  const int size = static_cast<int>(links_.size());
  for (int to = 0; to < size; ++to)
    send(to, {0, MatchKey::kPing, serial, static_cast<std::uint64_t>(end) | (last ? kLastPing : 0)},
         {});
  for (int from = 0; from < size; ++from) await_pong(from, serial, deadline);
}

}  // namespace stretto::detail
