#include "hosts/network.h"

#include <thread>

#include "runtime/communicator.h"

namespace stretto::detail {
namespace {

constexpr int kFrameTag = 0;
constexpr int kLongTag = 1;
// The news that a receive has been posted queues behind whatever else its rank is sending, so a
// link stays busy only if enough are posted ahead. Pages that no frame has needed take no memory.
constexpr int frames_posted(int ranks) { return std::clamp(256 / ranks, 4, 32); }

constexpr std::uint64_t kLastPing = 256;  // In a ping's step, beside the Life.
constexpr auto kPingPause = std::chrono::microseconds(50);

}  // namespace

Network::Network(Doorbell& bell, std::unique_ptr<Fabric> fabric, int address, int size)
    : bell_(bell), address_(address), links_(size), fabric_(std::move(fabric)) {
  try {
    for (int frame = 0; frame < frames_posted(size) * size; ++frame) {
      if (frame % size != address) await_frame(frame % size, Parcel(sizeof(Frame) + kFramedBytes));
    }
  } catch (...) {
    stop();
    throw;
  }
  fabric_->before_end([this] { announce(Life::kLeft, true); });
}

Network::~Network() {
  announce(Life::kLeft, true);
  stop();
}

void Network::changed() {
  ++version_;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  wake_.serve(bell_);
}

void Network::send(int to, const Topic& topic, const Parcel& parcel,
                   const std::shared_ptr<Outbox>& outbox) {
  if (to == address_) return deliver({to, topic, parcel});
  const auto post = [&](int tag, const Parcel& bytes, bool is_last) {
    fabric_->send(to, tag, {bytes.data(), bytes.bytes()}, [this, bytes, outbox, is_last](bool ok) {
      if (!outbox || !is_last) return;
      if (!ok) outbox->lost.store(true);
      --outbox->unsent;
      changed();
    });
  };
  const bool framed = parcel.bytes() <= kFramedBytes;
  const Parcel frame =
      Parcel::of(Frame{topic, parcel.bytes()}, parcel.data(), framed ? parcel.bytes() : 0);
  if (outbox) ++outbox->unsent;
  const std::scoped_lock lock(links_[to].sending);
  post(kFrameTag, frame, framed);
  if (!framed) post(kLongTag, parcel, true);
}

void Network::await_frame(int from, const Parcel& buffer) {
  fabric_->receive(from, kFrameTag, {buffer.data(), buffer.bytes()}, [this, from, buffer](bool ok) {
    try {
      if (ok) read_frame(from, buffer);
      if (ok) return await_frame(from, buffer);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Without memory, it is lost too.
    }
    links_[from].lost.store(true);
    changed();
  });
}

void Network::read_frame(int from, const Parcel& buffer) {
  const auto [topic, bytes] = buffer.head<Frame>();
  if (bytes <= kFramedBytes) return deliver({from, topic, {buffer.data() + sizeof(Frame), bytes}});
  const Message message = {from, topic, Parcel(bytes)};
  ++links_[from].arriving;
  fabric_->receive(from, kLongTag, {message.parcel.data(), bytes}, [this, message](bool ok) {
    if (ok) deliver(message);
    --links_[message.from].arriving;
  });
}

void Network::deliver(Message message) {
  const auto& [from, topic, parcel] = message;
  if (topic.channel == Topic::kPing) {
    if (topic.step != 0) links_[from].end.store(static_cast<Life>(topic.step & ~kLastPing));
    send(from, {0, Topic::kPong, topic.serial}, Parcel::of(time_on(CLOCK_REALTIME)));
    if ((topic.step & kLastPing) == 0) return;
    links_[from].lost.store(true);
    return changed();
  }
  if (topic.channel == Topic::kPong)
    message.parcel = Parcel::of(std::array{parcel.head<Duration>(), time_on(CLOCK_REALTIME)});
  if (topic.channel == Topic::kNotice) {
    notify(message);
  } else if (const std::scoped_lock lock(mutex_); !forgotten_.contains(topic.group)) {
    topic.channel == Topic::kMail ? mail_[topic.group].push_back(message)
                                  : void(inbox_[{topic, from}] = parcel);
  }
  changed();
}

void Network::notify(const Message& notice) {
  const std::uint64_t group = notice.topic.group;
  const std::scoped_lock lock(listening_);
  if (const auto listener = listeners_.find(group); listener != listeners_.end())
    return listener->second(notice);
  if (static_cast<Notice>(notice.topic.serial) == Notice::kQuestion) {
    send(notice.from, {group, Topic::kAnswer, notice.topic.step}, {});
  } else if (!forgotten_.contains(group)) {
    unheard_[group].push_back(notice);
  }
}

std::optional<Parcel> Network::take(int from, const Topic& topic) {
  const std::scoped_lock lock(mutex_);
  auto found = inbox_.extract({topic, from});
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
  for (const int address : addresses) key = scramble(key + address);
  const std::scoped_lock lock(mutex_);
  return scramble(key + groups_made_[key]++) | 1;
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

std::optional<Parcel> Network::await_pong(int from, std::uint64_t serial,
                                          Clock::time_point deadline) {
  for (;; std::this_thread::sleep_for(kPingPause)) {
    const bool last_look = links_[from].lost.load() || Clock::now() >= deadline;
    if (auto pong = take(from, {0, Topic::kPong, serial}); pong || last_look) return pong;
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
    send(peer, {0, Topic::kPing, serial}, {});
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
void Network::announce(Life end, bool last) {
  if (fabric_->stopped() || (last ? said_last_.exchange(true) : said_last_.load())) return;
  const std::uint64_t serial = ++pings_;
  const auto deadline = Clock::now() + kClosingGrace;
  const int size = static_cast<int>(links_.size());
  for (int to = 0; to < size; ++to)
    send(to, {0, Topic::kPing, serial, static_cast<std::uint64_t>(end) | (last ? kLastPing : 0)},
         {});
  for (int from = 0; from < size; ++from) await_pong(from, serial, deadline);
}

}  // namespace stretto::detail
