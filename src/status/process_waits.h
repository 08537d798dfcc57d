#pragma once

// What a process publishes for the search for deadlocks. deadlock.h describes the protocol.

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "base/clock.h"
#include "status/thread_state.h"
#include "status/wait_graph.h"

namespace stretto::detail {

struct ProcessWaits {
  static auto fields(auto& self) {
    return std::tie(self.polls, self.episode, self.duration, self.threads, self.calls,
                    self.confirmed, self.deadlock, self.deadlock_episodes);
  }

  std::uint64_t polls = 0;    // It grows with each publication, so the higher count is the newer.
  std::uint64_t episode = 0;  // Changes whenever anything moves. It is zero when not blocked.
  Duration duration = {};     // For how long nothing has moved.
  ThreadState threads = ThreadState::kRunning;
  std::vector<BlockedCall> calls = {};
  // The awaited processes that this one has confirmed, each with the episode that it was in.
  std::map<NodeId, std::uint64_t> confirmed = {};

  // The last deadlock that this process was part of, and the episode of each of its nodes.
  Cycle deadlock = {};
  std::map<NodeId, std::uint64_t> deadlock_episodes = {};
};

// One process's own waits, and the latest that it has heard of the processes which it depends on.
struct KnownWaits {
  static auto fields(auto& self) { return std::tie(self.own_id, self.processes); }
  ProcessWaits& own() { return processes[own_id]; }

  NodeId own_id = 0;
  std::map<NodeId, ProcessWaits> processes = {};
};

}  // namespace stretto::detail
