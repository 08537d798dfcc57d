#pragma once

#include <cstdint>

#include "call/call.h"
#include "collectives/channel.h"

namespace stretto::detail {

enum class Reached : std::uint8_t { kNothing, kFirstPost, kEnd };

// Runs a small blocking call straight through, for as long as nothing is out of the ordinary: no
// object, no virtual call, no clock. It posts just what Collective would, which takes over from
// wherever this stops. The caller holds the queue.
Reached try_one_round(Channel& channel, const Call& call);

}  // namespace stretto::detail
