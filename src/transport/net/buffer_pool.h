#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/net/net_buffer.h"

namespace stretto::detail {

// Reuses large buffers. The system allocator would return them to the kernel, and each new one
// would cost a page fault for every page. Any thread may call it, and a buffer may outlive it.
class BufferPool {
 public:
  NetBuffer allocate(std::size_t bytes) const;
  NetBuffer copy_of(const void* data, std::size_t bytes) const;

 private:
  struct FreeLists {
    std::mutex mutex;
    std::map<std::size_t, std::vector<NetBuffer>> by_size;
    std::size_t bytes = 0;
  };
  class Lease;

  std::shared_ptr<FreeLists> free_ = std::make_shared<FreeLists>();
};

}  // namespace stretto::detail
