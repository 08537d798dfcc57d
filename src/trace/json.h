#pragma once

// The values of a JSON document or a pickle. The input is not trusted to have any given form.
//
// RapidJSON's own document.h must not be included: in release 1.1.0, which Debian ships, GCC 14 and
// Clang 19 refuse to compile it.

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

namespace stretto::detail::trace {

inline constexpr int kMaxNesting = 64;

struct JsonContainer;

// A value that may be missing, or of another type than the caller asks for. Every accessor then
// returns an empty result, so lookups can be chained without checks. It does not own its contents.
class Json {
 public:
  using Data =
      std::variant<std::monostate, bool, std::int64_t, double, std::string_view, JsonContainer*>;

  Json() = default;
  explicit Json(Data data) : data_(data) {}

  explicit operator bool() const { return data_.index() != 0; }
  bool is_text() const { return std::holds_alternative<std::string_view>(data_); }
  bool is_array() const;
  // Null unless it is an array or an object.
  JsonContainer* container() const {
    const auto* found = std::get_if<JsonContainer*>(&data_);
    return found != nullptr ? *found : nullptr;
  }

  Json operator[](std::string_view key) const;
  Json operator[](std::size_t index) const {
    return index < items().size() ? items()[index] : Json();
  }
  std::span<const Json> items() const;
  // Calls `visit(key, value)` for each member of an object.
  template <class Visit>
  void for_each_member(Visit visit) const {
    const std::span<const Json> all = keys_and_values();
    for (std::size_t i = 0; i + 1 < all.size(); i += 2) visit(all[i].text(), all[i + 1]);
  }
  std::string_view text() const {
    const auto* found = std::get_if<std::string_view>(&data_);
    return found != nullptr ? *found : "";
  }
  // Booleans count as 0 and 1.
  std::optional<std::int64_t> integer() const;
  std::optional<double> number() const;

 private:
  std::span<const Json> keys_and_values() const;

  Data data_;
};

struct JsonContainer {
  std::pmr::vector<Json> contents;  // An object has its keys and values in turn.
  bool is_object = false;
  // A pickle can refer to one container many times. These two are noted when it is first measured.
  int nesting = 0;
  std::uint64_t expanded_size = 0;
};

// Owns the contents of values, and frees them all at once.
class JsonStore {
 public:
  Json text(std::string_view text);
  Json array() { return container(false); }
  Json object() { return container(true); }
  Json copy(Json value);
  void clear() { memory_.release(); }

 private:
  Json container(bool is_object);

  std::array<std::byte, 8192> first_block_;
  std::pmr::monotonic_buffer_resource memory_{first_block_.data(), first_block_.size()};
};

// Receives the parts of a document as they are read. A value is valid only during the call.
class JsonVisitor {
 public:
  virtual ~JsonVisitor() = default;
  // Whether the array under this top-level key should be delivered item by item. An array that is
  // the whole document has the empty key.
  virtual bool opens(std::string_view key) = 0;
  // Sees each string member of an item as it is read. Returning false drops the item, which is much
  // faster than building it.
  virtual bool keeps(std::string_view key, std::string_view text) = 0;
  virtual void item(Json item) = 0;
  // Receives each top-level member that `opens` did not ask for.
  virtual void member(std::string_view key, Json value) = 0;
};

}  // namespace stretto::detail::trace
