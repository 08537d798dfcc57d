#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace stretto::detail {

// A bit mask of a process's sleeping threads: the progress thread, and the callers inside a wait.
enum Sleepers : std::uint8_t { kNobody = 0, kProgress = 1, kCallers = 2, kEverybody = 3 };

// The one futex that all of a process's waiting threads sleep on.
class Doorbell {
 public:
  // How often the bell has rung. A sleeper reads this before its last look at what it awaits.
  std::uint32_t rings() const { return rings_.load(); }
  // Returns at once if the bell has rung since `rings` was read.
  void sleep(std::uint32_t rings, Sleepers as, Duration limit);
  void ring(Sleepers whom);

 private:
  std::atomic<std::uint32_t> rings_ = 0;
};

// A request to be rung when one particular thing happens, so that other traffic wakes nobody.
//
// The sleeper reads the bell's count, sets its bit here, fences, looks once more at what it awaits,
// and sleeps only if the count is unchanged. The waker makes the thing happen, fences, and looks
// here. One of the two fences comes first, so either the sleeper's last look sees the thing, or the
// waker sees the bit and changes the count before it wakes the futex.
class WakeRequest {
 public:
  // kNobody withdraws the progress thread's request, when a caller takes over its polling.
  void set(Sleepers who) {
    if (who != kNobody) {
      bits_.fetch_or(who);
      std::atomic_thread_fence(std::memory_order_seq_cst);
    } else if ((bits_.load(std::memory_order_relaxed) & kProgress) != 0) {
      bits_.fetch_and(kCallers);
    }
  }

  bool is_set() const { return bits_.load() != 0; }

  // Wakes those who have asked for it. The waker calls it after a seq_cst fence.
  void serve(Doorbell& bell) {
    if (bits_.load(std::memory_order_relaxed) == 0) return;
    if (const std::uint32_t who = bits_.exchange(0)) bell.ring(static_cast<Sleepers>(who));
  }

 private:
  std::atomic<std::uint32_t> bits_ = 0;
};

}  // namespace stretto::detail
