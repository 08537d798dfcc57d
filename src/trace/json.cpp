#include "trace/json.h"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

#include <cmath>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::detail::trace {
namespace {

constexpr int kMaxDepth = 64;
constexpr std::size_t kMaxItemBytes = 32 * kMiB;

// RapidJSON's input stream, over a Source. It ends in zeros.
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

// Builds each item, or top-level member, as a small document of its own.
class ItemParser {
 public:
  ItemParser(JsonStream& input, JsonVisitor& visitor) : input_(input), visitor_(visitor) {}

  // NOLINTBEGIN(readability-identifier-naming)
  bool Null() {
    return scalar([&] { document().Null(); });
  }
  bool Bool(bool value) {
    return scalar([&] { document().Bool(value); });
  }
  bool Int(int value) { return Int64(value); }
  bool Uint(unsigned value) { return Int64(value); }
  bool Int64(std::int64_t value) {
    return scalar([&] { document().Int64(value); });
  }
  bool Uint64(std::uint64_t value) {
    return scalar([&] { document().Uint64(value); });
  }
  bool Double(double value) {
    return scalar([&] { document().Double(value); });
  }
  static bool RawNumber(const char* /*text*/, unsigned /*length*/, bool /*copy*/) { return false; }

  bool String(const char* text, unsigned length, bool /*copy*/) {
    if (in_list_ && !dropped_ && depth_ == base_ + 1)
      dropped_ = !visitor_.keeps(key_, {text, length});
    return scalar([&] { document().String(text, length, true); });
  }

  bool Key(const char* text, unsigned length, bool /*copy*/) {
    if (dropped_) return true;
    if (depth_ == base_ || (in_list_ && depth_ == base_ + 1)) key_.assign(text, length);
    return depth_ == base_ || document().Key(text, length, true);
  }

  bool StartObject() {
    if (depth_ == 0) return descend();
    return open([&] { document().StartObject(); });
  }

  bool StartArray() {
    if (in_list_ || depth_ > base_ || (depth_ > 0 && !visitor_.opens(key_))) {
      return open([&] { document().StartArray(); });
    }
    if (depth_ == 0) visitor_.opens("");
    in_list_ = true;
    return descend();
  }

  bool EndObject(unsigned count) {
    return close([&] { document().EndObject(count); });
  }
  bool EndArray(unsigned count) {
    return close([&] { document().EndArray(count); });
  }
  // NOLINTEND(readability-identifier-naming)

 private:
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): it is empty only within deliver().
  rapidjson::Document& document() { return *document_; }

  bool descend() {
    base_ = ++depth_;
    return true;
  }

  template <class Add>
  bool scalar(Add add) {
    if (!dropped_) add();
    if (depth_ == base_) deliver();
    return true;
  }

  template <class Add>
  bool open(Add add) {
    if (++depth_ > kMaxDepth) reject("it is nested more than ", kMaxDepth, " deep");
    if (!dropped_) add();
    return true;
  }

  template <class Add>
  bool close(Add add) {
    if (depth_-- > base_) return scalar(add);
    base_ = depth_;
    in_list_ = false;
    return true;
  }

  void deliver() {
    if (!std::exchange(dropped_, false)) {
      auto built = [](auto& /*handler*/) { return true; };
      document().Populate(built);
      in_list_ ? visitor_.item(document()) : visitor_.member(key_, document());
    }
    document_.reset();
    pool_.Clear();
    document_.emplace(&pool_);
    input_.begin_item();
  }

  JsonStream& input_;
  JsonVisitor& visitor_;
  std::vector<char> memory_ = std::vector<char>(64 * kKiB);
  rapidjson::MemoryPoolAllocator<> pool_{memory_.data(), memory_.size()};
  std::optional<rapidjson::Document> document_{&pool_};
  std::string key_;
  int depth_ = 0;
  int base_ = 0;  // The depth at which values are delivered.
  bool in_list_ = false;
  bool dropped_ = false;
};

}  // namespace

Json Json::operator[](std::string_view key) const {
  if (!*this || !value_->IsObject()) return {};
  for (const auto& member : value_->GetObject()) {
    if (Json(member.name).text() == key) return member.value;
  }
  return {};
}

std::span<const rapidjson::Value> Json::items() const {
  if (!is_array()) return {};
  return {value_->Begin(), value_->Size()};
}

std::string_view Json::text() const {
  return is_text() ? std::string_view(value_->GetString(), value_->GetStringLength()) : "";
}

std::optional<std::int64_t> Json::integer() const {
  if (*this && value_->IsBool()) return value_->GetBool() ? 1 : 0;
  if (*this && value_->IsInt64()) return value_->GetInt64();
  // Some tools write every number as a float.
  const double value = number().value_or(0.5);
  return value == std::trunc(value) ? std::optional(static_cast<std::int64_t>(value))
                                    : std::nullopt;
}

std::optional<double> Json::number() const {
  if (!*this || !value_->IsNumber() || !(std::abs(value_->GetDouble()) < 9e18)) return std::nullopt;
  return value_->GetDouble();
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
