#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace stretto::detail::trace {

// Writes a protocol buffer message. The exports need only two of the wire types.
class Proto {
 public:
  Proto& number(int field, std::uint64_t value) {
    key(field, kVarint);
    varint(value);
    return *this;
  }

  Proto& text(int field, std::string_view value) {
    key(field, kLengthDelimited);
    return framed(value);
  }

  Proto& message(int field, const Proto& value) { return text(field, value.bytes); }

  // Appends the value with its length in front, and with no field number.
  Proto& framed(std::string_view value) {
    varint(value.size());
    bytes += value;
    return *this;
  }

  std::string bytes;

 private:
  static constexpr int kVarint = 0;
  static constexpr int kLengthDelimited = 2;

  void key(int field, int wire_type) { varint(field << 3 | wire_type); }

  // Writes seven bits a byte, the lowest first. A set top bit says that another byte follows.
  void varint(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  }
};

}  // namespace stretto::detail::trace
