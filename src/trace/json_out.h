#pragma once

#include <rapidjson/writer.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace stretto::detail::trace {

// Writes one JSON document. `object` and `members` take alternating keys and values.
class JsonOut {
 public:
  template <class... Pairs>
  void object(const Pairs&... pairs) {
    writer_.StartObject();
    (add(pairs), ...);
    writer_.EndObject();
  }

  template <class... Values>
  void array(const Values&... values) {
    writer_.StartArray();
    (add(values), ...);
    writer_.EndArray();
  }

  // Writes a value. A function is called, and does its own writing; a range becomes an array.
  template <class T>
  void add(const T& value) {
    if constexpr (std::is_invocable_v<T>) {
      value();
    } else if constexpr (std::is_same_v<T, bool>) {
      writer_.Bool(value);
    } else if constexpr (std::is_floating_point_v<T>) {
      writer_.Double(value);
    } else if constexpr (std::is_integral_v<T>) {
      writer_.Int64(static_cast<std::int64_t>(value));
    } else if constexpr (std::is_convertible_v<T, std::string_view>) {
      const std::string_view text = value;
      writer_.String(text.empty() ? "" : text.data(),
                     static_cast<rapidjson::SizeType>(text.size()));
    } else {
      array([&] {
        for (const auto& item : value) add(item);
      });
    }
  }

  // Adds members to the object that is being written, from a function that was passed to `object`.
  template <class... Pairs>
  void members(const Pairs&... pairs) {
    (add(pairs), ...);
  }

  std::string text() const { return {buffer_.GetString(), buffer_.GetSize()}; }

 private:
  rapidjson::StringBuffer buffer_;
  rapidjson::Writer<rapidjson::StringBuffer> writer_{buffer_};
};

}  // namespace stretto::detail::trace
