#pragma once

// RapidJSON, for files too large to hold and values that may be anything.

#include <rapidjson/document.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "trace/source.h"

namespace stretto::detail::trace {

// A value that need not be there, nor be of the type that is asked for.
class Json {
 public:
  Json() = default;
  Json(const rapidjson::Value& value) : value_(&value) {}

  explicit operator bool() const { return value_ != nullptr && !value_->IsNull(); }
  bool is_array() const { return *this && value_->IsArray(); }
  bool is_text() const { return *this && value_->IsString(); }

  const rapidjson::Value& raw() const { return *value_; }
  Json operator[](std::string_view key) const;
  Json operator[](std::size_t index) const {
    return index < items().size() ? items()[index] : Json();
  }
  std::span<const rapidjson::Value> items() const;
  std::string_view text() const;
  // True counts as 1.
  std::optional<std::int64_t> integer() const;
  std::optional<double> number() const;

 private:
  const rapidjson::Value* value_ = nullptr;
};

// Takes a document apart as it is read.
class JsonVisitor {
 public:
  virtual ~JsonVisitor() = default;
  // Whether this top-level key has a list whose items are wanted one by one. A list that is the
  // whole document has the empty key.
  virtual bool opens(std::string_view key) = 0;
  // Sees the text members of each item as they come. False drops the item, which is much faster.
  virtual bool keeps(std::string_view key, std::string_view text) = 0;
  virtual void item(Json item) = 0;
  // All other top-level members.
  virtual void member(std::string_view key, Json value) = 0;
};

// Returns what stopped it before the end, if anything did. Throws kInvalidArgument beyond a limit.
std::string visit_json(const Source& source, JsonVisitor& visitor);

}  // namespace stretto::detail::trace
