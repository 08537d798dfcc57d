#pragma once

// Streaming JSON input, for files that are too large to hold and values that may be anything.
//
// RapidJSON parses the text, but the values are held in JsonValue. RapidJSON's own document.h must
// not be included: in release 1.1.0, which Debian ships, GCC 14 and Clang 19 refuse to compile it.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "trace/source.h"

namespace stretto::detail::trace {

struct JsonMember;

// A parsed value, which owns its contents.
struct JsonValue {
  using Null = std::monostate;
  using Array = std::vector<JsonValue>;
  using Object = std::vector<JsonMember>;

  std::variant<Null, bool, std::int64_t, double, std::string, Array, Object> data;
};

struct JsonMember {
  std::string key;
  JsonValue value;
};

// A view of a value that may be missing, or of another type than the caller asks for. Every
// accessor then returns an empty result, so lookups can be chained without checks.
class Json {
 public:
  Json() = default;
  Json(const JsonValue& value) : value_(&value) {}

  explicit operator bool() const { return value_ != nullptr && as<JsonValue::Null>() == nullptr; }
  bool is_array() const { return as<JsonValue::Array>() != nullptr; }
  bool is_text() const { return as<std::string>() != nullptr; }

  const JsonValue& raw() const { return *value_; }
  Json operator[](std::string_view key) const;
  Json operator[](std::size_t index) const {
    return index < items().size() ? items()[index] : Json();
  }
  std::span<const JsonValue> items() const;
  std::string_view text() const;
  // Booleans count as 0 and 1.
  std::optional<std::int64_t> integer() const;
  std::optional<double> number() const;

 private:
  template <class T>
  const T* as() const {
    return value_ != nullptr ? std::get_if<T>(&value_->data) : nullptr;
  }

  const JsonValue* value_ = nullptr;
};

// Parses a whole text. The result is null if the text is not JSON, or is nested too deeply.
JsonValue parse_json(std::string_view text);

// Receives the parts of a document as they are read.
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

// Reads a document into the visitor. Returns the reason if it could not be read to its end, and
// otherwise an empty text. Throws kInvalidArgument if an item is too large or nested too deeply.
std::string visit_json(const Source& source, JsonVisitor& visitor);

}  // namespace stretto::detail::trace
