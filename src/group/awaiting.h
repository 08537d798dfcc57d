#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/clock.h"
#include "call/site.h"
#include "call/streams.h"
#include "status/status_page.h"

namespace stretto::detail {

// All that a blocked call, or a step of a group's set-up, tells the Supervisor.
struct Awaiting {
  // Which ranks take part. That decides whether the loss of a rank that is not in `ranks` fails the
  // call.
  enum class Participants : std::uint8_t {
    kAwaitedOnly,  // A send or a receive.
    kLockstep,     // A round on one host: all take part, and none can have finished.
    kOwnPace,      // A collective across hosts: all take part, and some may have finished.
    kSetUp,        // All take part, none can have finished, and none may leave.
  };

  Participants participants = Participants::kAwaitedOnly;
  std::string where = {};  // `group "dp", call 412`
  std::string call = {};   // `barrier()`. It is empty for kSetUp.
  // By group rank: this rank's site, and those of others on this host that are known to be there.
  std::map<int, Site> sites = {};
  // This process's status, from which a message gets earlier partings and any suspected deadlock.
  // It may be null.
  ProcessStatus* status = nullptr;

  std::vector<int> ranks = {};  // The group ranks without which it cannot take its next step.
  bool any = false;             // One of those ranks is enough.

  std::uint64_t progress = 0;   // Changes when the call advances, which restarts its timeout.
  Duration timeout = {};        // Zero means the group's.
  bool ends_by_itself = false;  // It waits only for the network, and not for a peer's program.

  StreamId stream = nullptr;  // The stream of a collective.
  // For kOwnPace: a rank has arrived once it has started this many collectives on the stream.
  std::uint64_t number = 0;
};

}  // namespace stretto::detail
