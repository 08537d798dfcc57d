#pragma once

// RapidJSON, for files too large to hold and values that may be anything.

#include <rapidjson/document.h>
#include <rapidjson/writer.h>

#include <functional>
#include <optional>
#include <span>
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
