// The network's pings, which compare clocks and tell the peers that this process is leaving.

#include <thread>

#include "base/system.h"
#include "stretto/error.h"
#include "transport/net/network.h"

namespace stretto::detail {

void Network::on_ping(const NetMessage& ping) {
  const auto farewell = ping.buffer.head<Farewell>();
  Peer& peer = peers_[ping.from];
  if (farewell.exit_state != ExitState::kRunning) peer.announced.store(farewell.exit_state);
  send(ping.from, {0, MatchKey::kPong, ping.key.sequence}, NetBuffer::of(time_on(CLOCK_REALTIME)));
  if (farewell.is_last) peer.said_last.store(true);
}

void Network::on_pong(const NetMessage& pong) {
  const std::scoped_lock lock(pongs_mutex_);
  pongs_[{pong.from, pong.key.sequence}] = {pong.buffer.head<Duration>(), time_on(CLOCK_REALTIME)};
}

std::optional<Network::Pong> Network::await_pong(int from, std::uint64_t sequence,
                                                 Clock::time_point deadline) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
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

// Closing a socket that has unread bytes may destroy what is still on its way to the peer. So this
// waits a moment for the pongs, which show that the peers have all that this process has sent.
void Network::say_farewell(Farewell farewell) noexcept try {
  if (!started_ || engine_->stopped() || said_last_.load()) return;
  if (farewell.is_last && said_last_.exchange(true)) return;
  const std::uint64_t sequence = ++pings_;
  const auto deadline = Clock::now() + kClosingGrace;
  const int size = static_cast<int>(peers_.size());
  for (int to = 0; to < size; ++to) {
    if (to != address_) send(to, {0, MatchKey::kPing, sequence}, NetBuffer::of(farewell));
  }
  for (int from = 0; from < size; ++from) {
    if (from != address_) await_pong(from, sequence, deadline);
  }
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
