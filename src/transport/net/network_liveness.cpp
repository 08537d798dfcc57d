// How the network learns what has become of the other ranks, and tells them about this one. The
// pings that carry a farewell also compare clocks.

#include <thread>

#include "base/numbers.h"
#include "base/system.h"
#include "stretto/error.h"
#include "transport/net/network.h"

namespace stretto::detail {
namespace {

// A process goes from kRunning through kExiting to its final state.
bool is_final(ExitState state) {
  return state != ExitState::kRunning && state != ExitState::kExiting;
}

ExitState later_of(ExitState known, ExitState heard) {
  return is_final(known) || heard == ExitState::kRunning ? known : heard;
}

}  // namespace

Network::Connection Network::connection_to(int address) const {
  const Peer& peer = peers_[address];
  // The farewell comes before the loss, so these are read in the opposite order.
  const bool is_lost = peer.is_lost.load();
  const bool is_heard = peer.is_heard.load();
  Farewell farewell = peer.own_farewell.load();
  if (!is_heard) farewell = peer.news.load();
  if (farewell.is_last || !is_lost) return {farewell.exit_state, !farewell.is_last};
  if (peer.was_cut.load()) return {farewell.exit_state, false, true};
  // A refused connection does not tell how the process has ended. News of that may be on its way.
  if (!is_heard) return {later_of(ExitState::kExiting, farewell.exit_state), false};
  const ExitState announced = later_of(farewell.exit_state, peer.news.load().exit_state);
  if (announced == ExitState::kRunning) return {ExitState::kKilled, false};
  return {after_vanishing(announced), false};
}

std::array<int, 2> Network::first_neighbours() const {
  const int size = static_cast<int>(peers_.size());
  return {(address_ + 1) % size, (address_ + size - 1) % size};
}

void Network::greet(int to) {
  if (peers_[to].is_greeted.load()) return;
  const std::scoped_lock lock(news_mutex_);
  greet_locked(to);
}

// The flag is set last, so that no other thread's message gets in front of these. Any news that is
// missing here is spread later, under the same mutex.
void Network::greet_locked(int to) {
  if (peers_[to].is_greeted.load()) return;
  if (!peers_[to].is_heard.load()) engine_->require_means_to_connect();
  send_now(to, {0, MatchKey::kHello}, {});
  for (const auto& [key, news] : news_) send_now(to, key, {news.data(), news.size()});
  for (std::size_t address = 0; address < peers_.size(); ++address) {
    const Farewell news = peers_[address].news.load();
    if (news != Farewell()) send_now(to, {0, MatchKey::kExitNews, address}, NetBuffer::of(news));
  }
  peers_[to].is_greeted.store(true);
}

int Network::neighbour(Side side) const {
  const int size = static_cast<int>(peers_.size());
  const int step = side == Side::kSuccessor ? 1 : size - 1;
  int rank = (address_ + step) % size;
  while (rank != address_ && !connection_to(rank).is_open) rank = (rank + step) % size;
  return rank;
}

// Connects to the next rank that is still there. Every rank does so, which closes the gap that a
// dead rank leaves.
void Network::mend_ring() {
  const int successor = neighbour(Side::kSuccessor);
  try {
    if (successor != address_ && !said_last_.load()) greet_locked(successor);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Without descriptors or memory, news goes round the ring in the other direction.
  }
}

void Network::tell_neighbours(const MatchKey& key, const NetBuffer& news) {
  mend_ring();
  for (const int to : {neighbour(Side::kSuccessor), neighbour(Side::kPredecessor)}) {
    try {
      if (to != address_ && has_connected_to(to)) send_now(to, key, news);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): as in mend_ring.
    }
  }
}

std::vector<int> Network::send_to_connected(const MatchKey& key, const NetBuffer& message) {
  std::vector<int> connected = iota(peers_.size());
  std::erase_if(connected, [&](int to) { return to == address_ || !has_connected_to(to); });
  for (const int to : connected) send(to, key, message);
  return connected;
}

void Network::spread_exit(int address, Farewell farewell) {
  // With a connection to every rank, each one sees an exit for itself.
  if (address == address_ || !traits_.connects_lazily) return;
  const std::scoped_lock lock(news_mutex_);
  const Farewell known = peers_[address].news.load();
  farewell = {later_of(known.exit_state, farewell.exit_state), known.is_last || farewell.is_last};
  if (farewell == known) return;
  peers_[address].news.store(farewell);
  tell_neighbours({0, MatchKey::kExitNews, static_cast<std::uint64_t>(address)},
                  NetBuffer::of(farewell));
}

bool Network::pass_on_failure(std::uint64_t group, const NetBuffer& failure) {
  const std::scoped_lock lock(news_mutex_);
  const MatchKey key = {group, MatchKey::kFailureNews};
  if (!news_.try_emplace(key, failure.text()).second) return false;
  tell_neighbours(key, failure);
  return true;
}

std::optional<NetMessage> Network::news_of_failure(std::uint64_t group) {
  const std::scoped_lock lock(news_mutex_);
  const auto found = news_.find({group, MatchKey::kFailureNews});
  if (found == news_.end()) return std::nullopt;
  return NetMessage{address_, found->first, {found->second.data(), found->second.size()}};
}

// Once one rank has raised, all others often do. So only the first few exceptions are passed on.
bool Network::pass_on_exception(int address, const NetBuffer& exception) {
  constexpr std::size_t kMaxPassedOn = 8;
  const std::scoped_lock lock(news_mutex_);
  if (!exceptions_.emplace(address, exception.text()).second) return false;
  if (traits_.connects_lazily && exceptions_.size() <= kMaxPassedOn) {
    const MatchKey key = {0, MatchKey::kExceptionNews, static_cast<std::uint64_t>(address)};
    news_[key] = exception.text();
    tell_neighbours(key, exception);
  }
  return true;
}

void Network::spread_own_exception() {
  const std::string text = status_ != nullptr ? status_->exception() : "";
  const NetBuffer exception(text.data(), text.size());
  if (text.empty() || engine_->stopped() || !pass_on_exception(address_, exception)) return;
  const MatchKey key = {0, MatchKey::kExceptionNews, static_cast<std::uint64_t>(address_)};
  send_to_connected(key, exception);
}

std::string Network::exception_of(int address) {
  const std::scoped_lock lock(news_mutex_);
  const auto found = exceptions_.find(address);
  return found != exceptions_.end() ? found->second : "";
}

// A rank that has destroyed its world has closed its connections, and may still run. It counts as
// kExiting.
ExitState Network::exit_state_of(int address) const {
  const Connection connection = connection_to(address);
  const bool has_left = !connection.is_open && connection.exit_state == ExitState::kRunning;
  return has_left ? ExitState::kExiting : connection.exit_state;
}

void Network::spread_failure(std::uint64_t group, const std::string& failure) {
  pass_on_failure(group, {failure.data(), failure.size()});
}

void Network::settle_loss(int from) {
  Peer& peer = peers_[from];
  if (!peer.is_broken || peer.arriving.load() > 0 || peer.is_lost.exchange(true)) return;
  peer.out_of_order.clear();
  if (peer.is_heard.load() && !peer.was_cut.load())
    spread_exit(from, {connection_to(from).exit_state, true});
  const std::scoped_lock lock(news_mutex_);
  mend_ring();
}

void Network::on_ping(const NetMessage& ping) {
  const auto farewell = ping.buffer.head<Farewell>();
  std::atomic<Farewell>& known = peers_[ping.from].own_farewell;
  send(ping.from, {0, MatchKey::kPong, ping.key.sequence}, NetBuffer::of(time_on(CLOCK_REALTIME)));
  if (farewell == Farewell() || known.load().is_last) return;
  known.store({later_of(known.load().exit_state, farewell.exit_state), farewell.is_last});
}

void Network::on_pong(const NetMessage& pong) {
  const std::scoped_lock lock(pongs_mutex_);
  pongs_[{pong.from, pong.key.sequence}] = {pong.buffer.head<Duration>(), time_on(CLOCK_REALTIME)};
}

std::optional<Network::Pong> Network::await_pong(int from, std::uint64_t sequence,
                                                 Clock::time_point deadline) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    engine_->poll();
    const bool is_last_look = !connection_to(from).is_open || Clock::now() >= deadline;
    const std::scoped_lock lock(pongs_mutex_);
    if (const auto pong = pongs_.extract({from, sequence})) return pong.mapped();
    if (is_last_look) return std::nullopt;
  }
}

// In the quickest round trip, the two directions are likeliest to have taken equally long.
Duration Network::clock_offset(int peer) {
  Duration quickest = kForever;
  Duration offset{};
  const auto deadline = Clock::now() + kClosingGrace;
  for (int trip = 0; trip < 16; ++trip) {
    const std::uint64_t sequence = ++pings_;
    const Duration sent = time_on(CLOCK_REALTIME);
    send(peer, {0, MatchKey::kPing, sequence}, NetBuffer::of(Farewell()));
    const auto pong = await_pong(peer, sequence, deadline);
    if (!pong) break;
    if (pong->arrival_time - sent >= quickest) continue;
    quickest = pong->arrival_time - sent;
    offset = pong->peer_time - (sent + quickest / 2);
  }
  return offset;
}

void Network::ping_connected(Farewell farewell, Clock::time_point deadline) {
  const std::uint64_t sequence = ++pings_;
  const MatchKey key = {0, MatchKey::kPing, sequence};
  for (const int peer : send_to_connected(key, NetBuffer::of(farewell)))
    await_pong(peer, sequence, deadline);
}

// Closing a socket that has unread bytes may destroy what is still on its way to the peer. So this
// waits a moment for the pongs, which show that the peers have all that this process has sent. Only
// then may the news of the exit reach them in another way.
void Network::say_farewell(Farewell farewell) noexcept try {
  if (!started_ || engine_->stopped() || said_last_.load()) return;
  if (farewell.is_last && said_last_.exchange(true)) return;
  spread_own_exception();
  ping_connected(farewell, Clock::now() + kClosingGrace);
  if (!traits_.connects_lazily) return;
  {
    const std::scoped_lock lock(news_mutex_);
    peers_[address_].news.store(farewell);
  }
  const MatchKey key = {0, MatchKey::kExitNews, static_cast<std::uint64_t>(address_)};
  send_to_connected(key, NetBuffer::of(farewell));
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers will see a death.
}

void Network::on_exit(ExitStage stage, ExitState state) {
  if (stage != ExitStage::kAnnounce && stage != ExitStage::kDisconnect) return;
  const Farewell farewell = {state, stage == ExitStage::kDisconnect};
  try {
    // Inside exit(), the calling thread's thread-local objects are gone, and PyTorch needs its own.
    start_thread("stretto-exit", [&] { say_farewell(farewell); }).join();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the peers will see the process vanish.
  }
  if (farewell.is_last) engine_->stop();
}

}  // namespace stretto::detail
