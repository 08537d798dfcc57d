#pragma once

#include <rapidjson/writer.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace stretto::detail::trace {

// Writes one document.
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

  // A function writes by itself; a range becomes a list.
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

  // Inside an object that a function fills.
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
