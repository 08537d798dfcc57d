#pragma once

#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "group/failure.h"
#include "group/vote.h"
#include "shm/liveness.h"
#include "status/peer_process.h"
#include "status/process_report.h"
#include "stretto/error.h"

namespace stretto::detail {

// What has become of a rank of a group. Later values are worse. A rank that is not kActive sends
// nothing more, and all that it has sent can be read.
enum class PeerState : std::uint8_t {
  kActive,
  kFailed,     // Its process runs, and knows that the group has failed.
  kLeftGroup,  // Its process runs, and has destroyed the group.
  kExiting,    // Its exit status is not yet known.
  kExited,
  kExitedWithError,
  kDisconnected,  // This rank has cut the connection, to get its buffers back from a transfer.
  kDied,
};

constexpr bool ended_badly(PeerState state) { return state >= PeerState::kExitedWithError; }

// Combines the state of a rank's process with what the rank has said about the group. A rank that
// was killed after it had left the group has done the group no harm.
constexpr PeerState peer_state(ExitState process, PeerState in_group) {
  switch (process) {
    case ExitState::kExiting:
      return PeerState::kExiting;
    case ExitState::kClean:
      return PeerState::kExited;
    case ExitState::kError:
      return PeerState::kExitedWithError;
    case ExitState::kKilled:
      return in_group == PeerState::kActive ? PeerState::kDied : in_group;
    default:
      return in_group;
  }
}

// What a rank says when it is asked why it is late.
struct PeerStatus {
  static auto fields(auto& self) {
    return std::tie(self.joined, self.uses_stream, self.calls, self.site, self.description);
  }

  bool joined = false;       // It has begun to set the group up.
  bool uses_stream = false;  // It has issued a collective on the stream in question.
  std::uint64_t calls = 0;   // The collectives that it has started on the stream, if across hosts.
  SiteText site = {};        // The site of the last of those.
  ProcessDescription description = {};

  std::future<PeerStatus> as_ready_future() && {
    std::promise<PeerStatus> promise;
    promise.set_value(std::move(*this));
    return promise.get_future();
  }
};

// One way in which a rank learns what has become of its peers, and tells them about itself: shared
// memory, the network, and during set-up also the store and the parent group. A monitor keeps the
// default for what it cannot know. No method waits for a peer. Ranks are group ranks.
class PeerMonitor {
 public:
  virtual ~PeerMonitor() = default;

  virtual PeerState state_of(int /*rank*/) { return PeerState::kActive; }
  // The failure that this rank has announced, if it has not been passed to the GroupState already.
  virtual std::optional<Failure> failure_of(int /*rank*/) { return std::nullopt; }
  // The future is not valid if this monitor cannot ask that rank.
  virtual std::future<PeerStatus> ask(int /*rank*/, std::string_view /*stream*/) { return {}; }
  virtual PeerProcess process_of(int /*rank*/) { return {}; }
  // The latest that is known, which may be out of date unless it is final.
  virtual Vote vote_of(int /*rank*/) { return {}; }
  // Why this rank itself cannot finish the group's set-up.
  virtual std::optional<Error> reason_to_give_up() { return std::nullopt; }

  // Each is called at most once, under the GroupState's mutex.
  virtual void announce_failure(const Failure& /*failure*/) {}
  virtual void announce_close() {}
};

}  // namespace stretto::detail
