#pragma once

#include "sched/communicator.h"

namespace stretto::detail {

// The Communicator of ranks on several hosts. `setup` has their network. Blocks until all have met.
std::shared_ptr<Communicator> join_across_hosts(const Setup& setup);

}  // namespace stretto::detail
