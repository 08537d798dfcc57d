#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

namespace stretto::detail {

// The payload of a message: either reference-counted bytes that the network owns, or a reference to
// a part of the program's memory.
class NetBuffer {
 public:
  NetBuffer() = default;
  explicit NetBuffer(std::size_t bytes) {
    if (bytes == 0) return;
    // NOLINTNEXTLINE(modernize-avoid-c-arrays)
    const auto units = std::make_shared_for_overwrite<std::max_align_t[]>(
        (bytes + sizeof(std::max_align_t) - 1) / sizeof(std::max_align_t));
    bytes_ = {reinterpret_cast<std::byte*>(units.get()), bytes};
    owner_ = units;
  }
  NetBuffer(const void* data, std::size_t bytes) : NetBuffer(bytes) { put(0, data, bytes); }
  NetBuffer(std::shared_ptr<void> owner, std::span<std::byte> bytes)
      : owner_(std::move(owner)), bytes_(bytes) {}

  template <class Head>
  static NetBuffer of(const Head& head) {
    NetBuffer buffer(sizeof head);
    buffer.put(0, &head, sizeof head);
    return buffer;
  }

  static NetBuffer borrowing(const std::byte* data, std::size_t bytes) {
    return {nullptr, std::span(const_cast<std::byte*>(data), bytes)};
  }

  std::byte* data() const { return bytes_.data(); }
  std::size_t bytes() const { return bytes_.size(); }
  bool is_borrowed() const { return !owner_ && !bytes_.empty(); }

  template <class Head>
  Head head() const {
    Head head;
    std::memcpy(static_cast<void*>(&head), data(), sizeof head);
    return head;
  }

  std::string_view text() const { return {reinterpret_cast<const char*>(data()), bytes()}; }

  void put(std::size_t offset, const void* from, std::size_t bytes) const {
    if (bytes > 0) std::memcpy(data() + offset, from, bytes);
  }

 private:
  std::shared_ptr<void> owner_;
  std::span<std::byte> bytes_;
};

}  // namespace stretto::detail
