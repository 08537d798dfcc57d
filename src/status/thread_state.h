#pragma once

#include <cstdint>

namespace stretto::detail {

// What the threads of a process that has unfinished calls are doing. Later values are more stuck.
enum class ThreadState : std::uint8_t {
  kRunning,  // No thread waits for those calls.
  kUnclear,  // A thread waits, but it or another thread may still go on and make a call.
  kBlocked,  // No thread can make a call before one of those has finished.
};

}  // namespace stretto::detail
