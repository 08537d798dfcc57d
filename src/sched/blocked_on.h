#pragma once

#include <optional>

#include "status/deadlock.h"

namespace stretto::detail {

// Why a task is blocked. With neither member set, it only waits for another task.
struct BlockedOn {
  bool computing = false;  // Its wait will end by itself, as one for local work does.
  std::optional<CallAndPeers> peers = {};  // It waits for other ranks.
};

}  // namespace stretto::detail
