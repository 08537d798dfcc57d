#include "trace/json.h"

#include <cmath>
#include <new>

namespace stretto::detail::trace {

bool Json::is_array() const { return container() != nullptr && !container()->is_object; }

std::span<const Json> Json::items() const {
  if (!is_array()) return {};
  return container()->contents;
}

std::span<const Json> Json::keys_and_values() const {
  if (container() == nullptr || !container()->is_object) return {};
  return container()->contents;
}

Json Json::operator[](std::string_view key) const {
  const std::span<const Json> all = keys_and_values();
  for (std::size_t i = 0; i + 1 < all.size(); i += 2) {
    if (all[i].text() == key) return all[i + 1];
  }
  return {};
}

std::optional<std::int64_t> Json::integer() const {
  if (const auto* whole = std::get_if<std::int64_t>(&data_)) return *whole;
  if (const auto* flag = std::get_if<bool>(&data_)) return *flag ? 1 : 0;
  // Some tools write every number as a float.
  const std::optional<double> value = number();
  if (!value || *value != std::trunc(*value)) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

std::optional<double> Json::number() const {
  std::optional<double> value;
  if (const auto* whole = std::get_if<std::int64_t>(&data_)) value = static_cast<double>(*whole);
  if (const auto* real = std::get_if<double>(&data_)) value = *real;
  // This leaves out NaN, and any number that an int64 could not hold.
  if (value && std::abs(*value) < 9e18) return value;
  return std::nullopt;
}

Json JsonStore::text(std::string_view text) {
  auto* const kept = static_cast<char*>(memory_.allocate(text.size() + 1, 1));
  return Json(std::string_view(kept, text.copy(kept, text.size())));
}

// A container has all its memory from the store, so its destructor need not run.
Json JsonStore::container(bool is_object) {
  void* const place = memory_.allocate(sizeof(JsonContainer), alignof(JsonContainer));
  return Json(new (place) JsonContainer{std::pmr::vector<Json>(&memory_), is_object});
}

Json JsonStore::copy(Json value) {
  if (value.is_text()) return text(value.text());
  if (value.container() == nullptr) return value;
  const Json copied = container(value.container()->is_object);
  copied.container()->contents.reserve(value.container()->contents.size());
  for (const Json each : value.container()->contents)
    copied.container()->contents.push_back(copy(each));
  return copied;
}

}  // namespace stretto::detail::trace
