#include "status/deadlock.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "base/system.h"
#include "base/wire.h"

namespace stretto::detail {
namespace {

// No process has this id.
constexpr NodeId kUnknownProcess = 0;

}  // namespace

void DeadlockDetector::withdraw() {
  ProcessWaits& own = known_.own();
  if (own.episode == 0) return;
  own.episode = 0;
  own.calls.clear();
  own.confirmed.clear();
  remote_peers_.clear();
  keep_only_reachable();
  status_.set_suspected_cycle({});
  publish();
}

void DeadlockDetector::begin_episode() {
  known_.own().episode = random_id();
  sightings_.clear();
  // An answer counts only if its question was asked during the episode.
  for (auto& [key, peer] : remote_peers_) peer.answer = nullptr;
}

NodeId DeadlockDetector::id_of(const PeerProcess& peer) {
  return peer.on_host() ? peer.on_host()->header().id : remote_peers_[peer.remote_key()].id;
}

void DeadlockDetector::merge(KnownWaits news) {
  for (auto& [id, waits] : news.processes) {
    if (id == known_.own_id) continue;
    ProcessWaits& known = known_.processes[id];
    if (waits.polls > known.polls) known = std::move(waits);
  }
}

void DeadlockDetector::hear_from(const PeerProcess& peer) {
  std::optional<KnownWaits> news;
  if (peer.on_host()) {
    news = read_waits(*peer.on_host());
  } else {
    RemotePeer& remote = remote_peers_[peer.remote_key()];
    const std::optional<std::string> answer = remote.answer ? remote.answer() : "";
    if (!answer) return;
    remote.answer = peer.ask(Topic::kWaits);
    if (answer->empty()) return;
    news = wire::decode<KnownWaits>(*answer);
    remote.id = news->own_id;
  }
  if (!news) return;
  const ProcessWaits& theirs = news->own();
  Sighting& sighting = sightings_[news->own_id];
  if (sighting.episode != theirs.episode) sighting = {theirs.episode, theirs.polls};
  sighting.has_polled_twice = theirs.episode != 0 && theirs.polls >= sighting.first_polls + 2;
  merge(std::move(*news));
}

// Forgets the processes that this one does not wait for, directly or through others. During the
// walk it reads the waits of this host's processes from their status pages, which is quicker than
// having them passed on.
void DeadlockDetector::keep_only_reachable() {
  std::set<NodeId> reached = {known_.own_id};
  for (std::deque<NodeId> queue = {known_.own_id}; !queue.empty(); queue.pop_front()) {
    const NodeId id = queue.front();
    const auto process = status_.endpoint().process_table().find(id);
    if (process && id != known_.own_id && !sightings_.contains(id)) {
      if (auto news = read_waits(*process)) merge(std::move(*news));
    }
    const auto waits = known_.processes.find(id);
    if (waits == known_.processes.end()) continue;
    for (const BlockedCall& call : waits->second.calls) {
      for (const NodeId next : call.awaited) {
        if (reached.insert(next).second) queue.push_back(next);
      }
    }
  }
  std::erase_if(known_.processes,
                [&](const auto& entry) { return !reached.contains(entry.first); });
}

void DeadlockDetector::publish() {
  ++known_.own().polls;
  KnownWaits for_host = {known_.own_id};
  for (const auto& [id, waits] : known_.processes) {
    if (id == known_.own_id || !status_.endpoint().process_table().find(id)) {
      for_host.processes[id] = waits;
    }
  }
  status_.publish_waits(known_, for_host);
}

// The stuck processes among those whose threads are in this state or a more stuck one.
WaitGraph DeadlockDetector::stuck_graph(ThreadState least, bool confirmed_only) const {
  WaitGraph graph;
  for (const auto& [id, waits] : known_.processes) {
    if (waits.episode == 0 || waits.threads < least) continue;
    const auto is_unconfirmed = [&, &confirmed = waits.confirmed](NodeId awaited) {
      const auto episode = confirmed.find(awaited);
      const auto theirs = known_.processes.find(awaited);
      return episode == confirmed.end() || theirs == known_.processes.end() ||
             episode->second != theirs->second.episode;
    };
    for (BlockedCall& call : graph[id] = waits.calls) {
      if (confirmed_only) std::ranges::replace_if(call.awaited, is_unconfirmed, kUnknownProcess);
    }
  }
  return only_stuck(std::move(graph));
}

DeadlockDetector::Outcome DeadlockDetector::judge() {
  ProcessWaits& own = known_.own();
  // A process that has found the cycle raises an error and so leaves it, perhaps before the others
  // have seen all of it. They therefore accept its finding, if that names their present episode.
  for (const auto& [id, waits] : known_.processes) {
    const auto named = waits.deadlock_episodes.find(known_.own_id);
    if (named == waits.deadlock_episodes.end() || named->second != own.episode) continue;
    if (id != known_.own_id) {
      own.deadlock = waits.deadlock;
      own.deadlock_episodes = waits.deadlock_episodes;
    }
    return {true, own.deadlock, true};
  }
  if (!stuck_graph(ThreadState::kRunning, false).contains(known_.own_id)) return {};
  const Cycle cycle = cycle_through(stuck_graph(ThreadState::kBlocked, true), known_.own_id);
  if (cycle.empty()) {
    return {true, cycle_through(stuck_graph(ThreadState::kUnclear, true), known_.own_id), false};
  }
  own.deadlock = cycle;
  own.deadlock_episodes.clear();
  for (const NodeId id : cycle.nodes) own.deadlock_episodes[id] = known_.processes.at(id).episode;
  return {true, cycle, true};
}

DeadlockDetector::Outcome DeadlockDetector::poll(std::vector<CallAndPeers> calls,
                                                 ThreadState threads, Duration duration) {
  ProcessWaits& own = known_.own();
  const bool was_blocked = own.threads == ThreadState::kBlocked;
  if (own.episode == 0 || was_blocked != (threads == ThreadState::kBlocked)) begin_episode();
  own.threads = threads;
  own.duration = duration;
  // These sightings are from before the poll that has just ended.
  own.confirmed.clear();
  for (const auto& [id, sighting] : sightings_) {
    if (sighting.has_polled_twice) own.confirmed[id] = sighting.episode;
  }

  const std::size_t known_before = known_.processes.size();
  std::set<std::pair<const Process*, PeerProcess::RemoteKey>> heard;
  std::set<std::pair<bool, std::vector<NodeId>>> listed;
  own.calls.clear();
  for (auto& [call, peers] : calls) {
    for (const PeerProcess& peer : peers) {
      if (heard.emplace(peer.on_host().get(), peer.remote_key()).second) hear_from(peer);
      call.awaited.push_back(id_of(peer));
    }
    // Of calls that await the same processes, the first is enough.
    if (listed.emplace(call.any, call.awaited).second) own.calls.push_back(std::move(call));
  }
  std::erase_if(sightings_, [&](const auto& entry) {
    const auto awaits = [&](const auto& call) {
      return std::ranges::count(call.awaited, entry.first);
    };
    return std::ranges::none_of(own.calls, awaits);
  });
  keep_only_reachable();
  is_learning_ = known_.processes.size() > known_before;

  Outcome outcome = judge();
  status_.set_suspected_cycle(outcome.cycle);
  publish();
  return outcome;
}

}  // namespace stretto::detail
