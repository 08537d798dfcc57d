#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace stretto::detail::trace {

// The two wire types of protocol buffers that the exports need.
class Proto {
 public:
  Proto& number(int field, std::uint64_t value) {
    varint(field << 3);
    varint(value);
    return *this;
  }

  Proto& text(int field, std::string_view value) {
    varint(field << 3 | 2);
    return framed(value);
  }

  Proto& message(int field, const Proto& value) { return text(field, value.bytes); }

  // With its length, and no field.
  Proto& framed(std::string_view value) {
    varint(value.size());
    bytes += value;
    return *this;
  }

  std::string bytes;

 private:
  void varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  }
};

}  // namespace stretto::detail::trace
