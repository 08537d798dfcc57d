#include "trace/json.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <cmath>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::detail::trace {
namespace {

constexpr int kMaxDepth = 64;
constexpr std::size_t kTypicalMembers = 4;
constexpr std::size_t kMaxItemBytes = 32 * kMiB;

// Adapts a Source to RapidJSON's input stream. At the end of the file it returns zero bytes, as
// RapidJSON expects.
class JsonStream {
 public:
  using Ch = char;

  explicit JsonStream(const Source& source) : source_(source), buffer_(256 * kKiB + 1) {
    refill();
    if (std::string_view(next_, end_).starts_with("\xef\xbb\xbf")) next_ += 3;
  }

  // NOLINTBEGIN(readability-identifier-naming)
  char Peek() const { return *next_; }
  char Take() {
    const char c = *next_;
    if (++next_ >= end_) [[unlikely]]
      refill();
    return c;
  }
  std::size_t Tell() const { return offset_ - (end_ - next_); }
  static char* PutBegin() { return nullptr; }
  static void Put(char /*c*/) {}
  static std::size_t PutEnd(char* /*begin*/) { return 0; }
  // NOLINTEND(readability-identifier-naming)

  bool at_end() const { return next_ == end_; }
  void begin_item() { item_offset_ = offset_; }

 private:
  [[gnu::noinline]] void refill() {
    if (offset_ - item_offset_ > kMaxItemBytes) {
      reject("at byte ", item_offset_, " it has an item of more than ", kMaxItemBytes / kMiB,
             " MiB");
    }
    const std::size_t got = source_.read(offset_, std::span(buffer_).first(buffer_.size() - 1));
    offset_ += got;
    buffer_[got] = 0;
    next_ = buffer_.data();
    end_ = next_ + got;
  }

  const char* next_ = nullptr;
  const char* end_ = nullptr;
  const Source& source_;
  std::vector<char> buffer_;
  std::size_t offset_ = 0;
  std::size_t item_offset_ = 0;
};

// A handler for RapidJSON's reader that builds one value.
class ValueBuilder {
 public:
  // NOLINTBEGIN(readability-identifier-naming)
  bool Null() { return add({}); }
  bool Bool(bool value) { return add({value}); }
  bool Int(int value) { return Int64(value); }
  bool Uint(unsigned value) { return Int64(value); }
  bool Int64(std::int64_t value) { return add({value}); }
  bool Uint64(std::uint64_t value) {
    if (std::in_range<std::int64_t>(value)) return Int64(static_cast<std::int64_t>(value));
    return Double(static_cast<double>(value));
  }
  bool Double(double value) { return add({value}); }
  static bool RawNumber(const char* /*text*/, unsigned /*length*/, bool /*copy*/) { return false; }
  bool String(const char* text, unsigned length, bool /*copy*/) {
    return add({std::string(text, length)});
  }
  bool Key(const char* text, unsigned length, bool /*copy*/) {
    std::get<JsonValue::Object>(open_.back().data).push_back({std::string(text, length), {}});
    return true;
  }
  bool StartObject() {
    JsonValue::Object members;
    members.reserve(kTypicalMembers);
    return open({std::move(members)});
  }
  bool StartArray() { return open({JsonValue::Array()}); }
  bool EndObject(unsigned /*count*/) { return close(); }
  bool EndArray(unsigned /*count*/) { return close(); }
  // NOLINTEND(readability-identifier-naming)

  // The latest value that was completed.
  JsonValue& result() { return result_; }
  // Forgets a value that is only partly built.
  void abandon() { open_.clear(); }

 private:
  bool add(JsonValue&& value) {
    if (open_.empty()) {
      result_ = std::move(value);
    } else if (auto* array = std::get_if<JsonValue::Array>(&open_.back().data)) {
      array->push_back(std::move(value));
    } else {
      std::get<JsonValue::Object>(open_.back().data).back().value = std::move(value);
    }
    return true;
  }

  bool open(JsonValue&& container) {
    open_.push_back(std::move(container));
    return std::ssize(open_) <= kMaxDepth;
  }

  bool close() {
    JsonValue container = std::move(open_.back());
    open_.pop_back();
    return add(std::move(container));
  }

  std::vector<JsonValue> open_;  // The arrays and objects that have not ended, outermost first.
  JsonValue result_;
};

// A handler for RapidJSON's reader that builds each item of the main array, and each other
// top-level member, as a value of its own, and hands that value to the visitor.
class ItemParser {
 public:
  ItemParser(JsonStream& input, JsonVisitor& visitor) : input_(input), visitor_(visitor) {}

  // NOLINTBEGIN(readability-identifier-naming)
  bool Null() {
    return end_value([&] { builder_.Null(); });
  }
  bool Bool(bool value) {
    return end_value([&] { builder_.Bool(value); });
  }
  bool Int(int value) { return Int64(value); }
  bool Uint(unsigned value) { return Int64(value); }
  bool Int64(std::int64_t value) {
    return end_value([&] { builder_.Int64(value); });
  }
  bool Uint64(std::uint64_t value) {
    return end_value([&] { builder_.Uint64(value); });
  }
  bool Double(double value) {
    return end_value([&] { builder_.Double(value); });
  }
  static bool RawNumber(const char* /*text*/, unsigned /*length*/, bool /*copy*/) { return false; }

  bool String(const char* text, unsigned length, bool copy) {
    if (!dropped_ && is_directly_in_item()) dropped_ = !visitor_.keeps(key_, {text, length});
    return end_value([&] { builder_.String(text, length, copy); });
  }

  bool Key(const char* text, unsigned length, bool copy) {
    if (dropped_) return true;
    const bool top_level = depth_ == delivery_depth_;
    if (top_level || is_directly_in_item()) key_.assign(text, length);
    if (!top_level) builder_.Key(text, length, copy);
    return true;
  }

  bool StartObject() {
    if (depth_ == 0) return deliver_contents();
    return open([&] { builder_.StartObject(); });
  }

  bool StartArray() {
    if (in_main_array_ || depth_ > delivery_depth_ || (depth_ > 0 && !visitor_.opens(key_))) {
      return open([&] { builder_.StartArray(); });
    }
    if (depth_ == 0) visitor_.opens("");
    in_main_array_ = true;
    return deliver_contents();
  }

  bool EndObject(unsigned count) {
    return close([&] { builder_.EndObject(count); });
  }
  bool EndArray(unsigned count) {
    return close([&] { builder_.EndArray(count); });
  }
  // NOLINTEND(readability-identifier-naming)

 private:
  bool is_directly_in_item() const { return in_main_array_ && depth_ == delivery_depth_ + 1; }

  // Enters the document or its main array. Neither is built; their contents are delivered.
  bool deliver_contents() {
    ++depth_;
    delivery_depth_ = depth_;
    return true;
  }

  // In these three functions, `build` passes the event on to the builder.
  template <class Build>
  bool end_value(Build build) {
    if (!dropped_) build();
    if (depth_ == delivery_depth_) deliver();
    return true;
  }

  template <class Build>
  bool open(Build build) {
    ++depth_;
    if (depth_ > kMaxDepth) reject("it is nested more than ", kMaxDepth, " deep");
    if (!dropped_) build();
    return true;
  }

  template <class Build>
  bool close(Build build) {
    --depth_;
    if (depth_ >= delivery_depth_) return end_value(build);
    // The main array or the whole document has ended.
    delivery_depth_ = depth_;
    in_main_array_ = false;
    return true;
  }

  void deliver() {
    if (dropped_) {
      builder_.abandon();
    } else if (in_main_array_) {
      visitor_.item(builder_.result());
    } else {
      visitor_.member(key_, builder_.result());
    }
    dropped_ = false;
    input_.begin_item();
  }

  JsonStream& input_;
  JsonVisitor& visitor_;
  ValueBuilder builder_;
  std::string key_;  // The latest key at the top level, or directly in an item.
  int depth_ = 0;
  int delivery_depth_ = 0;  // A value that ends at this depth goes to the visitor.
  bool in_main_array_ = false;
  bool dropped_ = false;  // The visitor does not want the current item.
};

}  // namespace

Json Json::operator[](std::string_view key) const {
  if (const auto* members = as<JsonValue::Object>()) {
    for (const auto& [name, value] : *members) {
      if (name == key) return value;
    }
  }
  return {};
}

std::span<const JsonValue> Json::items() const {
  if (const auto* array = as<JsonValue::Array>()) return *array;
  return {};
}

std::string_view Json::text() const {
  if (const auto* text = as<std::string>()) return *text;
  return "";
}

std::optional<std::int64_t> Json::integer() const {
  if (const auto* flag = as<bool>()) return *flag ? 1 : 0;
  if (const auto* whole = as<std::int64_t>()) return *whole;
  // Some tools write every number as a float.
  const std::optional<double> value = number();
  if (!value || *value != std::trunc(*value)) return std::nullopt;
  return static_cast<std::int64_t>(*value);
}

std::optional<double> Json::number() const {
  std::optional<double> value;
  if (const auto* whole = as<std::int64_t>()) value = static_cast<double>(*whole);
  if (const auto* real = as<double>()) value = *real;
  // This leaves out NaN, and any number that an int64 could not hold.
  if (value && std::abs(*value) < 9e18) return value;
  return std::nullopt;
}

JsonValue parse_json(std::string_view text) {
  rapidjson::MemoryStream input(text.data(), text.size());
  ValueBuilder builder;
  if (rapidjson::Reader().Parse(input, builder).IsError()) return {};
  return std::move(builder.result());
}

std::string visit_json(const Source& source, JsonVisitor& visitor) {
  constexpr unsigned kFlags = rapidjson::kParseNanAndInfFlag | rapidjson::kParseTrailingCommasFlag |
                              rapidjson::kParseStopWhenDoneFlag;
  JsonStream input(source);
  ItemParser parser(input, visitor);
  const rapidjson::ParseResult result = rapidjson::Reader().Parse<kFlags>(input, parser);
  if (result) return {};
  if (input.at_end()) return cat("it ends early, at byte ", input.Tell());
  std::string cause = rapidjson::GetParseError_En(result.Code());
  cause.pop_back();
  return cat("it is not valid JSON at byte ", result.Offset(), " (", cause, ")");
}

}  // namespace stretto::detail::trace
