#pragma once

#include <atomic>
#include <cstdint>

#include "call/site.h"
#include "shm/arena.h"

namespace stretto::detail {

// A copy of a process's table of sites in its arena, where peers can read it even after its death.
//
// The one writer only appends. It writes an entry, and then stores the count with release. A reader
// loads the count with acquire, and reads only the entries below it, which never change.
class SharedSites {
 public:
  bool has(std::uint16_t index) const { return index < count_.load(std::memory_order_acquire); }

  // Copies the sites that this process has added since the last time. One thread at a time.
  void catch_up(Arena& arena);

  // `arena` is the one that this object is in.
  SiteText read(Mapping& arena, std::uint16_t index) const;

 private:
  std::atomic<std::uint32_t> count_ = 1;
  Offset entries_ = 0;
};

}  // namespace stretto::detail
