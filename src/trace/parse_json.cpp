#include "trace/parse_json.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::detail::trace {
namespace {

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
  explicit ValueBuilder(JsonStore& store) : store_(store) {}

  // NOLINTBEGIN(readability-identifier-naming)
  bool Null() { return add(Json()); }
  bool Bool(bool value) { return add(Json(value)); }
  bool Int(int value) { return Int64(value); }
  bool Uint(unsigned value) { return Int64(value); }
  bool Int64(std::int64_t value) { return add(Json(value)); }
  bool Uint64(std::uint64_t value) {
    if (std::in_range<std::int64_t>(value)) return Int64(static_cast<std::int64_t>(value));
    return Double(static_cast<double>(value));
  }
  bool Double(double value) { return add(Json(value)); }
  static bool RawNumber(const char* /*text*/, unsigned /*length*/, bool /*copy*/) { return false; }
  bool String(const char* text, unsigned length, bool /*copy*/) {
    return add(store_.text({text, length}));
  }
  bool Key(const char* text, unsigned length, bool copy) { return String(text, length, copy); }
  bool StartObject() { return open(); }
  bool StartArray() { return open(); }
  bool EndObject(unsigned /*count*/) { return close(store_.object()); }
  bool EndArray(unsigned /*count*/) { return close(store_.array()); }
  // NOLINTEND(readability-identifier-naming)

  // The latest value that was completed.
  Json result() const { return values_.back(); }
  // Forgets all values, also one that is only partly built.
  void clear() {
    values_.clear();
    starts_.clear();
    store_.clear();
  }

 private:
  bool add(Json value) {
    values_.push_back(value);
    return true;
  }

  bool open() {
    starts_.push_back(std::ssize(values_));
    return std::ssize(starts_) <= kMaxNesting;
  }

  bool close(Json container) {
    container.container()->contents.assign(values_.begin() + starts_.back(), values_.end());
    values_.resize(starts_.back());
    starts_.pop_back();
    return add(container);
  }

  JsonStore& store_;
  std::vector<Json> values_;            // The contents of the containers that have not ended.
  std::vector<std::ptrdiff_t> starts_;  // Where those of each begin, the outermost first.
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
    if (depth_ > kMaxNesting) reject("it is nested more than ", kMaxNesting, " deep");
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
    if (!dropped_ && in_main_array_) visitor_.item(builder_.result());
    if (!dropped_ && !in_main_array_) visitor_.member(key_, builder_.result());
    builder_.clear();
    dropped_ = false;
    input_.begin_item();
  }

  JsonStream& input_;
  JsonVisitor& visitor_;
  JsonStore store_;
  ValueBuilder builder_{store_};
  std::string key_;  // The latest key at the top level, or directly in an item.
  int depth_ = 0;
  int delivery_depth_ = 0;  // A value that ends at this depth goes to the visitor.
  bool in_main_array_ = false;
  bool dropped_ = false;  // The visitor does not want the current item.
};

}  // namespace

Json parse_json(std::string_view text, JsonStore& store) {
  rapidjson::MemoryStream input(text.data(), text.size());
  ValueBuilder builder(store);
  return rapidjson::Reader().Parse(input, builder).IsError() ? Json() : builder.result();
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
