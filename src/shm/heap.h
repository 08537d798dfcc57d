#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>

#include "base/system.h"
#include "shm/arena.h"

namespace stretto::detail {

// The program's own buffers in the arena. Fresh pages cost a fault in every process that touches
// them, so the most recently freed ranges are kept for the next request of the same size.
class Heap {
 public:
  static constexpr std::size_t kKeptBytes = 128 * kMiB;
  static constexpr std::size_t kKeptRanges = 256;

  explicit Heap(Arena& arena) : arena_(arena) {}

  std::shared_ptr<void> allocate(std::size_t bytes);

 private:
  Range take(std::size_t bytes);
  void keep(Range range);

  Arena& arena_;
  ForkGuard fork_;
  std::mutex mutex_;
  std::deque<Range> kept_;  // The newest first.
  std::size_t kept_bytes_ = 0;
};

}  // namespace stretto::detail
