#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "status/status_page.h"

namespace stretto::detail {

// A call that cannot go on until other ranks do something.
struct BlockedCall {
  int rank = 0;      // This process's global rank.
  bool any = false;  // One of the awaited processes is enough.
  // The ids of the awaited processes' arenas. Zero stands for a process on another host.
  std::vector<std::uint64_t> awaited = {};
  std::string text = {};  // `group "dp", call 3: barrier(), for ranks 1-2`
};

// For ProcessStatus::publish_wait. Of calls that await the same processes, it keeps the first.
std::string encode(const std::vector<BlockedCall>& calls);

struct BlockedProcess {
  WaitState state;
  std::vector<BlockedCall> calls;
};

// Empty if the process is not blocked, or is just changing what it has published.
std::optional<BlockedProcess> read_blocked_calls(const Process& process);

// Sentences about a process that has not turned up: whether it runs, and what it did last.
std::string describe_process(const Process& process, int global_rank);

}  // namespace stretto::detail
