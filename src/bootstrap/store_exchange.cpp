#include "bootstrap/store_exchange.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "base/numbers.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "bootstrap/set_up_wait.h"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;

// A larger group stops reading at the first absent rank, except once a second, to spare the store.
constexpr int kMaxRanksAlwaysRead = 16;
// A conflict is reported this late, so that the other ranks can arrive and be told of it.
constexpr Duration kConflictDelay = 1s;
constexpr Duration kTimeForLateRanks = 5s;
constexpr Duration kLongestPoll = 200ms;

std::string failure_key(std::uint64_t nonce) { return cat("stretto/failed/", nonce); }

std::string heard_key(std::string_view failure_id, int rank) {
  return cat("stretto/heard/", failure_id, "/", rank);
}

// Adds to the count of this process's failed set-ups under a name, and returns the count.
int count_failed_attempts(const std::string& name, int more) {
  static std::mutex mutex;
  static auto* const counts = new std::map<std::string, int>;  // Threads may use it during exit.
  const std::scoped_lock lock(mutex);
  if (more == 0 && !counts->contains(name)) return 0;
  return (*counts)[name] += more;
}

}  // namespace

StoreExchange::StoreExchange(Store& store, GroupState& group,
                             RemoteWatch::OwnAddress own_network_address)
    : store_(store),
      group_(group),
      peers_(group.size()),
      remote_watch_(std::move(own_network_address)),
      failed_attempts_(count_failed_attempts(address_key(group.rank()), 0)) {}

void StoreExchange::publish() { store_.set(address_key(group_.rank()), own_.encode()); }

std::string StoreExchange::address_key(int rank) const {
  return cat("stretto/", group_.name(), "/", rank);
}

std::string StoreExchange::key() const { return cat("stretto/hosts/", own_.confirms, "/"); }

Topology StoreExchange::exchange(Runtime& runtime, ShmPeers& local, PeerAddress own) {
  own_ = std::move(own);
  own_.failed_attempts = failed_attempts_;
  local_ = &local;
  peers_[group_.rank()].address = own_;
  bool published = false;
  await_ranks(group_, runtime, [&] {
    if (!std::exchange(published, true)) publish();
    read_unknown_addresses(runtime, local);
    const std::optional<int> watched = next_remote_rank();
    if (watched && !watch(*watched)) read_address(runtime, local, *watched);
    std::vector<int> awaited = iota(group_.size());
    std::erase_if(awaited, [&](int rank) { return is_known(rank); });
    // A rank that this one has confirmed may go on, and die, so it must be watched by then.
    if (awaited.empty() && watched && !is_watched(*watched)) awaited = {*watched};
    // This rank too may go on and die, which its host's ranks notice only once they have paired.
    if (awaited.empty() && watched) {
      awaited = local.yet_to_pair_back();
      if (!awaited.empty()) require_descriptors(1);  // They fetch this rank's arena through one.
    }
    if (awaited.empty()) awaited = poll_confirmations(runtime, local);
    if (!awaited.empty()) poll_failure();
    return awaited;
  });
  std::vector<HostIdentity> hosts;
  hosts.reserve(peers_.size());
  for (const Peer& peer : peers_) {
    const PeerAddress address = peer.is_remote ? peer.address.value_or(own_) : own_;
    hosts.push_back({static_cast<std::uint64_t>(address.first_local_rank), address.host.name});
  }
  return Topology(hosts);
}

bool StoreExchange::is_known(int rank) const {
  return local_->is_paired(rank) || peers_[rank].is_remote;
}

void StoreExchange::read_unknown_addresses(Runtime& runtime, ShmPeers& local) {
  const bool reads_all = group_.size() <= kMaxRanksAlwaysRead || Clock::now() >= next_full_read_;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (!is_known(rank)) read_address(runtime, local, rank);
    if (!is_known(rank) && !reads_all) return;
  }
  if (reads_all) next_full_read_ = Clock::now() + 1s;
}

std::optional<int> StoreExchange::next_remote_rank() const {
  for (int step = 1; step < group_.size(); ++step) {
    const int rank = (group_.rank() + step) % group_.size();
    if (peers_[rank].is_remote) return rank;
  }
  return std::nullopt;
}

// Returns false if the rank's address is worth reading again.
bool StoreExchange::watch(int rank) {
  const PeerAddress address = peers_[rank].address.value_or(PeerAddress());
  if (remote_watch_.serve(own_, address)) publish();
  return remote_watch_.watch(rank, address);
}

// Also true if that rank cannot be watched.
bool StoreExchange::is_watched(int rank) {
  const Peer& peer = peers_[rank];
  if (!peer.is_remote || !peer.address || !peer.address->has_tried_to_listen) return false;
  watch(rank);
  return true;
}

bool StoreExchange::has_confirmed(int rank) const {
  const std::optional<PeerAddress>& address = peers_[rank].address;
  return own_.confirms != 0 && address && address->confirms == own_.confirms;
}

PeerState StoreExchange::state_of(int rank) {
  return remote_watch_.has_died(rank, has_confirmed(rank)) ? PeerState::kDied : PeerState::kActive;
}

// Returns the ranks on other hosts that have not confirmed this rank's set of addresses.
std::vector<int> StoreExchange::poll_confirmations(Runtime& runtime, ShmPeers& local) {
  if (std::ranges::none_of(peers_, &Peer::is_remote)) return {};
  std::uint64_t hash = 0;
  for (const Peer& peer : peers_) hash = mix64(hash + peer.address.value_or(own_).block.nonce);
  own_.first_local_rank =
      static_cast<int>(std::ranges::find(peers_, false, &Peer::is_remote) - peers_.begin());
  if (std::exchange(own_.confirms, hash) != hash) publish();
  std::vector<int> unconfirmed;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (!peers_[rank].is_remote || has_confirmed(rank)) continue;
    read_address(runtime, local, rank);
    if (!peers_[rank].is_remote || !has_confirmed(rank)) unconfirmed.push_back(rank);
  }
  return unconfirmed;
}

void StoreExchange::read_address(Runtime& runtime, ShmPeers& local, int rank) {
  const std::optional<std::string> encoded = store_.get(address_key(rank));
  if (!encoded) return;
  const PeerAddress address = PeerAddress::decode(*encoded);
  Peer& peer = peers_[rank];
  peer = {.address = address};
  if (const auto conflict = address.conflict_with(group_, rank)) {
    if (peer_is_also_stuck(address.block.nonce) && Clock::now() - start_ > kConflictDelay) {
      throw fail_set_up(group_, ErrorKind::kMismatch, rank, *conflict);
    }
    return;
  }
  peer.is_remote = address.host.key != own_.host.key;
  if (peer.is_remote) return;
  const auto process = runtime.endpoint().attach(address.process);
  if (!process) return;  // It has not answered yet.
  if (*process) return local.try_pair(rank, *process, address.block);
  peer.unreachable = !peer_is_also_stuck(address.block.nonce);
  if (peer.unreachable) return;
  if (is_served_here(address.process)) throw fail_to_share_memory(group_, rank);
  peer.is_remote = true;  // It is alive, on a clone of this machine.
}

// An address that conflicts or cannot be reached may be left over from an earlier run. To find out,
// each of the two ranks writes a key with both nonces, which only a live peer can do.
bool StoreExchange::peer_is_also_stuck(std::uint64_t peer_nonce) {
  store_.set(cat("stretto/stranded/", own_.block.nonce, "/", peer_nonce), "1");
  return store_.get(cat("stretto/stranded/", peer_nonce, "/", own_.block.nonce)).has_value();
}

std::vector<std::string> StoreExchange::all_gather(Runtime& runtime, const std::string& own) {
  const std::string prefix = cat(key(), "all-gather/", all_gathers_++, "/");
  store_.set(cat(prefix, group_.rank()), own);
  std::vector<std::string> values;
  await_ranks(group_, runtime, [&]() -> std::vector<int> {
    if (const std::optional<int> watched = next_remote_rank()) watch(*watched);
    // Over a slow link, reading all values in one poll would leave the wait unsupervised.
    const auto end_of_poll = Clock::now() + kLongestPoll;
    while (std::ssize(values) < group_.size()) {
      const int rank = static_cast<int>(values.size());
      std::optional<std::string> value;
      if (Clock::now() < end_of_poll) value = store_.get(cat(prefix, rank));
      if (!value) {
        poll_failure();
        return {rank};
      }
      values.push_back(std::move(*value));
    }
    return {};
  });
  return values;
}

void StoreExchange::poll_failure() {
  if (Clock::now() - start_ < kTick) return;  // Most set-ups are over by then.
  if (auto failure = failure_of(group_.rank())) group_.set_remote_failure(std::move(*failure));
}

std::optional<Failure> StoreExchange::failure_of(int /*rank*/) try {
  if (own_.block.nonce == 0) return std::nullopt;
  const std::optional<std::string> value = store_.get(failure_key(own_.block.nonce));
  if (!value) return std::nullopt;
  const std::size_t space = value->find(' ');
  was_told_ = true;
  store_.set(heard_key(value->substr(0, space), group_.rank()), "1");
  return Failure::decode(std::string_view(*value).substr(space + 1));
} catch (const std::exception&) {
  return std::nullopt;  // The store has gone down, perhaps with the rank in question.
}

std::future<PeerStatus> StoreExchange::ask(int rank, std::string_view /*stream*/) {
  if (!peers_[rank].unreachable) return {};
  const std::string description = cat("The process that last announced itself as rank ",
                                      group_.global(rank), " does not answer.");
  return PeerStatus{.description = description}.as_ready_future();
}

void StoreExchange::tell(int rank, const Failure& failure) {
  std::optional<PeerAddress> address = peers_[rank].address;
  if (local_ == nullptr || !local_->is_paired(rank)) {
    const std::optional<std::string> encoded = store_.get(address_key(rank));
    if (encoded) address = PeerAddress::decode(*encoded);
  }
  // A rank with more failed attempts has got past this one, and is trying again.
  if (!address || address->failed_attempts > failed_attempts_) return;
  store_.set(failure_key(address->block.nonce), cat(failure_id_, " ", failure.encode()));
}

// A rank that has read the failure from the store does not pass it on, because the others may
// already be trying again.
void StoreExchange::announce_failure(const Failure& failure) try {
  count_failed_attempts(address_key(group_.rank()), 1);
  if (was_told_ || failure_of(group_.rank())) return;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank()) tell(rank, failure);
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers will time out.
}

void StoreExchange::tell_late_ranks(const Failure& failure) noexcept try {
  std::vector<int> ranks = iota(group_.size());
  std::erase(ranks, group_.rank());
  const auto has_heard = [&](int rank) {
    return store_.get(heard_key(cat(failure_id_), rank)).has_value();
  };
  const Duration limit = std::min(kTimeForLateRanks, group_.timeout());
  for (Stopwatch waited; !was_told_ && !ranks.empty() && waited.elapsed() < limit;) {
    std::this_thread::sleep_for(kTick);
    std::erase_if(ranks, has_heard);
    for (const int rank : ranks) tell(rank, failure);
  }
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers will time out.
}

}  // namespace stretto::detail
