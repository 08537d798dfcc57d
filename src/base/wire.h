#pragma once

// Turns values into bytes and back, for messages between processes that run the same protocol.
//
// A value is a string, a vector, map, pair or optional of values, a struct whose `fields(self)`
// ties its members, or else anything that can be copied as bytes.

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "stretto/error.h"

namespace stretto::detail::wire {

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIs<Template<Arguments...>, Template> = true;

template <class T>
void append(std::string& bytes, const T& value) {
  if constexpr (requires { T::fields(value); }) {
    std::apply([&](const auto&... field) { (append(bytes, field), ...); }, T::fields(value));
  } else if constexpr (kIs<T, std::pair>) {
    append(bytes, value.first);
    append(bytes, value.second);
  } else if constexpr (kIs<T, std::optional>) {
    append(bytes, value.has_value());
    if (value) append(bytes, *value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    append(bytes, static_cast<std::uint32_t>(value.size()));
    bytes += value;
  } else if constexpr (kIs<T, std::vector> || kIs<T, std::map>) {
    append(bytes, static_cast<std::uint32_t>(value.size()));
    for (const auto& item : value) append(bytes, item);
  } else {
    static_assert(std::is_trivially_copyable_v<T>);
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
}

inline std::string_view take_bytes(std::string_view& rest, std::size_t count) {
  if (count > rest.size()) throw Error(ErrorKind::kSystem, "a peer's message ends early");
  return std::exchange(rest, rest.substr(count)).substr(0, count);
}

template <class T>
T take(std::string_view& rest) {
  T value{};
  if constexpr (requires { T::fields(value); }) {
    const auto fill = [&]<class... Fields>(Fields&... field) {
      ((field = take<Fields>(rest)), ...);
    };
    std::apply(fill, T::fields(value));
  } else if constexpr (kIs<T, std::pair>) {
    value.first = take<typename T::first_type>(rest);
    value.second = take<typename T::second_type>(rest);
  } else if constexpr (kIs<T, std::optional>) {
    if (take<bool>(rest)) value = take<typename T::value_type>(rest);
  } else if constexpr (std::is_same_v<T, std::string>) {
    value = take_bytes(rest, take<std::uint32_t>(rest));
  } else if constexpr (kIs<T, std::vector>) {
    for (auto left = take<std::uint32_t>(rest); left > 0; --left) {
      value.push_back(take<typename T::value_type>(rest));
    }
  } else if constexpr (kIs<T, std::map>) {
    for (auto left = take<std::uint32_t>(rest); left > 0; --left) {
      value.insert(take<std::pair<typename T::key_type, typename T::mapped_type>>(rest));
    }
  } else {
    std::memcpy(static_cast<void*>(&value), take_bytes(rest, sizeof value).data(), sizeof value);
  }
  return value;
}

template <class T>
std::string encode(const T& value) {
  std::string bytes;
  append(bytes, value);
  return bytes;
}

template <class T>
T decode(std::string_view bytes) {
  return take<T>(bytes);
}

}  // namespace stretto::detail::wire
