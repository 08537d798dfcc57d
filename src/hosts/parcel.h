#pragma once

#include <cstring>
#include <memory>
#include <string_view>

namespace stretto::detail {

// Bytes that the network owns. A transfer cannot be called back, so none touches a user's buffer.
class Parcel {
 public:
  Parcel() = default;
  explicit Parcel(std::size_t bytes) : data_(new std::byte[bytes]), bytes_(bytes) {}
  Parcel(const void* data, std::size_t bytes) : Parcel(bytes) { put(0, data, bytes); }

  template <class Head>
  static Parcel of(const Head& head, const void* data = nullptr, std::size_t bytes = 0) {
    Parcel parcel(sizeof head + bytes);
    parcel.put(0, &head, sizeof head);
    parcel.put(sizeof head, data, bytes);
    return parcel;
  }

  std::byte* data() const { return data_.get(); }
  std::size_t bytes() const { return bytes_; }

  template <class Head>
  Head head() const {
    Head head;
    std::memcpy(static_cast<void*>(&head), data(), sizeof head);
    return head;
  }

  template <class Head>
  std::string_view text_after() const {
    return {reinterpret_cast<const char*>(data()) + sizeof(Head), bytes_ - sizeof(Head)};
  }

  void put(std::size_t offset, const void* from, std::size_t bytes) const {
    if (bytes > 0) std::memcpy(data() + offset, from, bytes);
  }

 private:
  std::shared_ptr<std::byte[]> data_;  // NOLINT(modernize-avoid-c-arrays)
  std::size_t bytes_ = 0;
};

}  // namespace stretto::detail
