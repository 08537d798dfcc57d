#include "shm/heap.h"

#include <algorithm>

namespace stretto::detail {

std::shared_ptr<void> Heap::allocate(std::size_t bytes) {
  const Range range = take(bytes);
  return {arena_.mapping()->at(range.offset), [this, range](void*) {
            if (!fork_.in_child()) keep(range);  // In a child the memory is the parent's.
          }};
}

Range Heap::take(std::size_t bytes) {
  {
    const std::scoped_lock lock(mutex_);
    const auto fit = std::find_if(kept_.begin(), kept_.end(), [&](const Range& range) {
      return range.bytes >= bytes && range.bytes - bytes < page_bytes();
    });
    if (fit != kept_.end()) {
      const Range range = *fit;
      kept_.erase(fit);
      kept_bytes_ -= range.bytes;
      return range;
    }
  }
  return arena_.allocate(bytes, bytes);
}

void Heap::keep(Range range) {
  if (range.bytes > kKeptBytes) return arena_.release(range);
  const std::scoped_lock lock(mutex_);
  kept_.push_front(range);
  kept_bytes_ += range.bytes;
  while (kept_bytes_ > kKeptBytes || kept_.size() > kKeptRanges) {
    kept_bytes_ -= kept_.back().bytes;
    arena_.release(kept_.back());
    kept_.pop_back();
  }
}

}  // namespace stretto::detail
