#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <string_view>

namespace stretto::detail {

// Reference-counted bytes that the network owns. An engine's transfer cannot be cancelled, so none
// may touch a user's buffer.
class NetBuffer {
 public:
  NetBuffer() = default;
  explicit NetBuffer(std::size_t bytes) : data_(new std::byte[bytes]), bytes_(bytes) {}
  NetBuffer(const void* data, std::size_t bytes) : NetBuffer(bytes) { put(0, data, bytes); }

  template <class Head>
  static NetBuffer of(const Head& head, const void* data = nullptr, std::size_t bytes = 0) {
    NetBuffer buffer(sizeof head + bytes);
    buffer.put(0, &head, sizeof head);
    buffer.put(sizeof head, data, bytes);
    return buffer;
  }

  std::byte* data() const { return data_.get(); }
  std::size_t bytes() const { return bytes_; }

  template <class Head>
  Head head() const {
    Head head;
    std::memcpy(static_cast<void*>(&head), data(), sizeof head);
    return head;
  }

  std::string_view text() const { return {reinterpret_cast<const char*>(data()), bytes_}; }

  void put(std::size_t offset, const void* from, std::size_t bytes) const {
    if (bytes > 0) std::memcpy(data() + offset, from, bytes);
  }

 private:
  std::shared_ptr<std::byte[]> data_;  // NOLINT(modernize-avoid-c-arrays)
  std::size_t bytes_ = 0;
};

}  // namespace stretto::detail
