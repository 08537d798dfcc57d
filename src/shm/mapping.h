#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>

#include "base/numbers.h"
#include "base/system.h"

namespace stretto::detail {

// A position in a process's arena, which means the same to all its peers.
using Offset = std::uint64_t;

// This process's view of one arena, its own or a peer's. The arena's file is a row of extents,
// each twice as large as the one before, and each is mapped when first touched. So the address
// space taken stays in proportion to what is used. No allocation spans two extents.
class Mapping {
 public:
  static constexpr std::size_t kFirstExtentBytes = 32 * kMiB;
  static constexpr int kExtents = 20;

  static constexpr int extent_of(Offset offset) {
    return static_cast<int>(std::bit_width(offset / kFirstExtentBytes + 1)) - 1;
  }
  static constexpr std::size_t extent_bytes(int extent) { return kFirstExtentBytes << extent; }
  static constexpr Offset extent_start(int extent) {
    return extent_bytes(extent) - kFirstExtentBytes;
  }

  explicit Mapping(Descriptor file) : file_(std::move(file)) {}
  ~Mapping();

  int descriptor() const { return file_.get(); }

  template <class T = std::byte>
  T* at(Offset offset) {
    const int extent = extent_of(offset);
    std::byte* base = bases_.at(extent).load(std::memory_order_acquire);
    if (base == nullptr) base = map(extent);
    return reinterpret_cast<T*>(base + (offset - extent_start(extent)));
  }

  // Where these bytes are, if they are in this arena.
  std::optional<Offset> find(const std::byte* data, std::size_t bytes) const;

  // Backs a range with memory near the calling thread. Touching a range that nobody has committed
  // could raise SIGBUS; this throws instead.
  void commit(Offset offset, std::size_t bytes);

  // For a forked child: from now on what it writes here is its own.
  void make_private();

 private:
  std::byte* map(int extent);

  Descriptor file_;
  std::mutex mutex_;
  std::array<std::atomic<std::byte*>, kExtents> bases_{};
};

// A range that is committed from its start, as far as it has been needed.
class LazyRange {
 public:
  LazyRange() = default;
  LazyRange(Mapping& mapping, Offset offset, std::size_t bytes)
      : mapping_(&mapping), offset_(offset), bytes_(bytes), data_(mapping.at(offset)) {}

  std::byte* data() const { return data_; }

  std::byte* for_writing(std::size_t bytes) {
    if (bytes > committed_) grow(bytes);
    return data_;
  }

 private:
  void grow(std::size_t bytes);

  Mapping* mapping_ = nullptr;
  Offset offset_ = 0;
  std::size_t bytes_ = 0;
  std::byte* data_ = nullptr;
  std::size_t committed_ = 0;
};

std::size_t page_bytes();

}  // namespace stretto::detail
