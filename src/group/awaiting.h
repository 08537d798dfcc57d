#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/clock.h"
#include "call/streams.h"

namespace stretto::detail {

// All that a blocked call, or a step of a group's set-up, tells the Supervisor.
struct Awaiting {
  // Which ranks take part, and what follows for those that are not awaited just now.
  enum class Participants : std::uint8_t {
    kAwaitedOnly,  // A send or a receive.
    kLockstep,     // A round on one host: all take part, and none can have finished.
    kOwnPace,      // A collective across hosts: all take part, and some may have finished.
    kSetUp,        // All take part, none can have finished, and none may leave.
  };

  Participants participants = Participants::kAwaitedOnly;
  std::string where = {};  // `group "dp", call 412`
  std::string call = {};   // `barrier()`. It is empty for kSetUp.

  std::vector<int> ranks = {};  // The group ranks without which it cannot take its next step.
  bool any = false;             // One of those ranks is enough.
  bool only_deaths = false;     // See Call::only_deaths.

  std::uint64_t progress = 0;        // Changes when the call advances, which restarts its timeout.
  Duration timeout = {};             // Zero means the group's.
  std::string suspected_cycle = {};  // See ProcessStatus::suspected_cycle.

  StreamId stream = nullptr;  // The stream of a collective.
  // For kOwnPace: a rank has arrived once it has started this many collectives on the stream.
  std::uint64_t number = 0;
};

}  // namespace stretto::detail
