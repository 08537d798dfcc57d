// The device's memory, and pinned memory on the host. Neither is ever given back to the system.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <unordered_set>
#include <utility>
#include <vector>

#include "simulated/simulated.h"

namespace stretto::test::sim {
namespace {

constexpr int kPoison = 0xff;  // It is a NaN in every float, and -1 in every integer.

// As in PyTorch's caching allocator, a block belongs to the stream that it was allocated on. That
// stream may use it again as soon as the host has freed it, unless recordStream has named others.
class DeviceAllocator final : public c10::Allocator {
 public:
  static DeviceAllocator& get() {
    static auto& allocator = *new DeviceAllocator;
    return allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, kDevice};
    const std::scoped_lock lock(mutex_);
    std::erase_if(awaited_, [&](Block* block) {
      if (!std::ranges::all_of(block->uses, ThreadDevice::is_done)) return false;
      recycle(block);
      return true;
    });
    std::vector<Block*>& free = free_[{current_stream().id(), bytes}];
    if (free.empty()) {
      counts_.reserved_bytes += bytes;
      free.push_back(&blocks_.emplace_back(Block{c10::alloc_cpu(bytes), bytes, current_stream()}));
      std::memset(free.back()->data, kPoison, bytes);
    }
    Block* const block = free.back();
    free.pop_back();
    return {block->data, block, release, kDevice};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    enqueue([=] { std::memcpy(to, from, bytes); });
  }

  void record(const c10::DataPtr& memory, c10::Stream stream) {
    const std::scoped_lock lock(mutex_);
    auto* const block = memory.cast_context<Block>(release);
    if (block == nullptr || stream == block->stream) return;
    ++counts_.recorded_streams;
    block->other_streams.insert(stream);
  }

  MemoryCounts counts() {
    const std::scoped_lock lock(mutex_);
    return counts_;
  }

 private:
  struct Block {
    void* data;
    std::size_t bytes;
    c10::Stream stream;
    std::unordered_set<c10::Stream> other_streams = {};
    std::vector<ThreadDevice::Event> uses = {};
  };

  static void release(void* context) {
    auto* const block = static_cast<Block*>(context);
    const std::scoped_lock lock(get().mutex_);
    for (const c10::Stream stream : std::exchange(block->other_streams, {}))
      block->uses.push_back(ThreadDevice::record(handle_of(stream)));
    if (block->uses.empty()) return get().recycle(block);
    get().awaited_.push_back(block);
  }

  // The poison stands for the block's next user.
  void recycle(Block* block) {
    block->uses.clear();
    ThreadDevice::enqueue(handle_of(block->stream), [data = block->data, bytes = block->bytes] {
      std::memset(data, kPoison, bytes);
    });
    free_[{block->stream.id(), block->bytes}].push_back(block);
  }

  std::mutex mutex_;
  std::list<Block> blocks_;
  std::map<std::pair<c10::StreamId, std::size_t>, std::vector<Block*>> free_;
  std::vector<Block*> awaited_;
  MemoryCounts counts_;
};

class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& get() {
    static auto& allocator = *new PinnedAllocator;
    return allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::kCPU};
    void* const data = std::memset(c10::alloc_cpu(bytes), kPoison, bytes);
    const std::scoped_lock lock(mutex_);
    sizes_[data] = bytes;
    return {data, data, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool has(const void* data) {
    const std::scoped_lock lock(mutex_);
    return sizes_.contains(data);
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(get().mutex_);
    std::memset(data, kPoison, get().sizes_.at(data));
  }

  std::mutex mutex_;
  std::map<const void*, std::size_t> sizes_;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::get(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    c10::DataPtr memory = device_allocator().allocate(bytes);
    if (const std::size_t kept = std::min(bytes, storage.nbytes()); kept > 0)
      device_allocator().copy_data(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

void register_memory() {
  c10::SetAllocator(c10::kPrivateUse1, &device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

c10::Allocator& device_allocator() { return DeviceAllocator::get(); }

void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  DeviceAllocator::get().record(memory, stream);
}

bool is_pinned(const void* data) { return PinnedAllocator::get().has(data); }

MemoryCounts memory_counts() { return DeviceAllocator::get().counts(); }

}  // namespace stretto::test::sim
