#pragma once

#include "hosts/engine.h"
#include "sched/communicator.h"

namespace stretto::detail {

// Makes the network of a world. Its ranks tell each other their hosts, those on one host map each
// other's arenas, and clocks are compared. Fills in `setup`, which then needs no store.
void introduce(Setup& setup, std::unique_ptr<NetEngine> engine);

}  // namespace stretto::detail
