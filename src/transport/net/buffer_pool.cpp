#include "transport/net/buffer_pool.h"

#include <bit>
#include <new>
#include <utility>

#include "base/numbers.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kSmallestPooled = 16 * kKiB;
constexpr std::size_t kMaxFreeBytes = 8 * kMiB;

// Four sizes for each power of two, so that at most a fifth of a buffer is unused.
std::size_t size_class_of(std::size_t bytes) { return round_up(bytes, std::bit_floor(bytes) / 4); }

}  // namespace

// Returns its buffer to the pool when it is destroyed.
class BufferPool::Lease {
 public:
  Lease(std::shared_ptr<FreeLists> free, NetBuffer buffer)
      : free_(std::move(free)), buffer_(std::move(buffer)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  ~Lease() {
    const std::scoped_lock lock(free_->mutex);
    // Otherwise the sizes of earlier calls could fill the pool for good.
    if (free_->bytes + buffer_.bytes() > kMaxFreeBytes) {
      std::erase_if(free_->by_size, [&](auto& entry) { return entry.first != buffer_.bytes(); });
      free_->bytes = free_->by_size.empty() ? 0 : same_size().size() * buffer_.bytes();
    }
    if (free_->bytes + buffer_.bytes() > kMaxFreeBytes) return;
    try {
      same_size().push_back(buffer_);
      free_->bytes += buffer_.bytes();
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the buffer is freed.
    }
  }

 private:
  std::vector<NetBuffer>& same_size() { return free_->by_size[buffer_.bytes()]; }

  std::shared_ptr<FreeLists> free_;
  NetBuffer buffer_;
};

NetBuffer BufferPool::allocate(std::size_t bytes) const {
  if (bytes < kSmallestPooled) return NetBuffer(bytes);
  const std::size_t size = size_class_of(bytes);
  NetBuffer whole;
  {
    const std::scoped_lock lock(free_->mutex);
    // The buffer that was freed last is the likeliest to be in the cache.
    if (std::vector<NetBuffer>& unused = free_->by_size[size]; !unused.empty()) {
      whole = std::move(unused.back());
      unused.pop_back();
      free_->bytes -= size;
    }
  }
  if (whole.bytes() == 0) whole = NetBuffer(size);
  return {std::make_shared<Lease>(free_, whole), std::span(whole.data(), bytes)};
}

NetBuffer BufferPool::copy_of(const void* data, std::size_t bytes) const {
  NetBuffer buffer = allocate(bytes);
  buffer.put(0, data, bytes);
  return buffer;
}

}  // namespace stretto::detail
