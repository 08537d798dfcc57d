#pragma once

#include <cstdint>

#include "call/call.h"
#include "transport/shm/channel.h"

namespace stretto::detail {

enum class Reached : std::uint8_t { kNothing, kFirstPost, kEnd };

// Runs a small blocking call straight through, without a state machine, a virtual call or a clock
// read. It stops early if the call is not simple, a peer is late or the headers differ. It posts
// just what Collective would, which takes over from wherever this stops. The caller holds the
// queue.
Reached try_one_round(Channel& channel, const Call& call);

}  // namespace stretto::detail
