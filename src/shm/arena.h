#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

#include "shm/mapping.h"

namespace stretto::detail {

struct Range {
  Offset offset = 0;
  std::size_t bytes = 0;
};

// This process's shared memory: one sparse memfd, handed out in whole pages. It has no name, so it
// is gone with the last process that maps it. The first allocation is at offset 0.
class Arena {
 public:
  Arena();

  const std::shared_ptr<Mapping>& mapping() const { return mapping_; }

  // The range reads as zeros. Only its first `committed_bytes` are backed by memory.
  Range allocate(std::size_t bytes, std::size_t committed_bytes);
  // Returns the memory to the system. Where holes cannot be punched, as on gVisor, it is kept for
  // later allocations. No peer may touch the range any more.
  void release(Range range);

 private:
  Range take(std::size_t bytes);
  void add_extent();

  std::shared_ptr<Mapping> mapping_;
  std::mutex mutex_;
  std::map<Offset, std::size_t> free_;
  int extents_ = 0;
};

}  // namespace stretto::detail
