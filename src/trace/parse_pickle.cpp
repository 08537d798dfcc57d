#include "trace/parse_pickle.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <vector>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::detail::trace {
namespace {

constexpr std::size_t kMaxPickleBytes = 256 * kMiB;
// A pickle can refer to one value many times, so a small one may stand for a vast document.
constexpr std::uint64_t kMaxGrowth = 64;
constexpr std::size_t kTextBytesPerValue = 16;

// They are named as in Python's pickletools.
enum class Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kBinBytes = 'B',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kBinString = 'T',
  kShortBinString = 'U',
  kBinUnicode = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kGlobal = 'c',
  kAppends = 'e',
  kBinGet = 'h',
  kLongBinGet = 'j',
  kBinPut = 'q',
  kLongBinPut = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kEmptySet = 0x8f,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
};

// Pickle's stack machine. Tuples and sets become arrays, and texts point into the pickle itself.
class Unpickler {
 public:
  Unpickler(std::string_view bytes, JsonStore& store) : bytes_(bytes), store_(store) {}

  Json load() {
    try {
      while (step()) {
      }
    } catch (const EndsEarly&) {
      is_whole_ = false;
      return salvage();
    }
    return from_top(1);
  }

  bool is_whole() const { return is_whole_; }

 private:
  struct EndsEarly : std::exception {};

  [[noreturn]] void refuse_as_damaged() const {
    reject("this pickle is damaged, or holds more than plain data, at byte ", position_);
  }

  [[noreturn]] static void refuse_global(std::string_view module, std::string_view name) {
    reject("this pickle cannot be read: it refers to ", clean_text(module), ".", clean_text(name),
           ", and only plain data is read");
  }

  std::string_view take(std::size_t count) {
    if (count > bytes_.size() - position_) throw EndsEarly();
    position_ += count;
    return bytes_.substr(position_ - count, count);
  }

  template <class T>
  T take_as() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  std::string_view take_line() {
    const std::string_view line = take(bytes_.find('\n', position_) - position_);
    take(1);
    return line;
  }

  // A number that does not fit in 64 bits becomes null.
  Json take_long() {
    const std::string_view bytes = take(take_as<std::uint8_t>());
    if (bytes.size() > sizeof(std::int64_t)) return {};
    std::int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    return Json(value);
  }

  void push(Json::Data data) { stack_.emplace_back(data); }

  // Where the last `count` values start. They must all be above the latest mark.
  std::size_t start_of_last(std::size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back())) refuse_as_damaged();
    return stack_.size() - count;
  }

  Json from_top(std::size_t depth) const { return stack_[start_of_last(depth)]; }

  std::size_t pop_mark() {
    if (marks_.empty()) refuse_as_damaged();
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return mark;
  }

  // Moves the values from `start` on into the container.
  void move_into(Json target, std::size_t start) {
    JsonContainer* const container = target.container();
    if (container == nullptr || (container->is_object && (stack_.size() - start) % 2 != 0))
      refuse_as_damaged();
    // As in JSON, a key that is a number becomes text.
    for (std::size_t i = start; container->is_object && i < stack_.size(); i += 2) {
      if (!stack_[i].is_text()) stack_[i] = store_.text(cat(stack_[i].integer().value_or(-1)));
    }
    const auto values = std::span(stack_).subspan(start);
    container->contents.insert(container->contents.end(), values.begin(), values.end());
    stack_.resize(start);
  }

  // Moves them into the container that lies just below them.
  void extend(std::size_t start) { move_into(from_top(stack_.size() - start + 1), start); }

  void make_array(std::size_t start) {
    const Json array = store_.array();
    move_into(array, start);
    stack_.push_back(array);
  }

  // Picklers count their memo up from zero, so an index is never beyond the bytes read so far.
  void remember(std::size_t index) {
    if (index > position_) refuse_as_damaged();
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = from_top(1);
  }

  void recall(std::size_t index) {
    if (index >= memo_.size()) refuse_as_damaged();
    stack_.push_back(memo_[index]);
  }

  // Runs one opcode. Returns false after the last.
  bool step() {
    using enum Opcode;
    // clang-format off
    switch (take_as<Opcode>()) {
      case kStop: return false;
      case kProto: take(1); break;
      case kFrame: take(8); break;
      case kMark: marks_.push_back(stack_.size()); break;

      case kNone: push({}); break;
      case kNewTrue: push(true); break;
      case kNewFalse: push(false); break;
      case kBinInt: push(std::int64_t{take_as<std::int32_t>()}); break;
      case kBinInt1: push(std::int64_t{take_as<std::uint8_t>()}); break;
      case kBinInt2: push(std::int64_t{take_as<std::uint16_t>()}); break;
      case kLong1: stack_.push_back(take_long()); break;
      case kBinFloat: push(std::bit_cast<double>(__builtin_bswap64(take_as<std::uint64_t>()))); break;
      case kBinUnicode: case kBinString: case kBinBytes:
        push(take(take_as<std::uint32_t>())); break;
      case kShortBinUnicode: case kShortBinString: case kShortBinBytes:
        push(take(take_as<std::uint8_t>())); break;

      case kEmptyDict: stack_.push_back(store_.object()); break;
      case kEmptyList: case kEmptyTuple: case kEmptySet: stack_.push_back(store_.array()); break;
      case kTuple1: make_array(start_of_last(1)); break;
      case kTuple2: make_array(start_of_last(2)); break;
      case kTuple3: make_array(start_of_last(3)); break;
      case kTuple: case kFrozenSet: make_array(pop_mark()); break;
      case kAppend: extend(start_of_last(1)); break;
      case kSetItem: extend(start_of_last(2)); break;
      case kAppends: case kSetItems: case kAddItems: extend(pop_mark()); break;

      case kMemoize: remember(memo_.size()); break;
      case kBinPut: remember(take_as<std::uint8_t>()); break;
      case kLongBinPut: remember(take_as<std::uint32_t>()); break;
      case kBinGet: recall(take_as<std::uint8_t>()); break;
      case kLongBinGet: recall(take_as<std::uint32_t>()); break;

      case kStackGlobal: refuse_global(from_top(2).text(), from_top(1).text());
      case kGlobal: {
        const std::string_view module = take_line();
        refuse_global(module, take_line());
      }
      default: refuse_as_damaged();
    }
    // clang-format on
    return true;
  }

  // The first mark belongs to the document, and the second to one of its members. A third belongs
  // to an item of that member, which is incomplete and is dropped.
  Json salvage() {
    if (marks_.size() > 2) {
      stack_.resize(std::max(marks_[2], marks_[1] + 1) - 1);
      marks_.resize(2);
    }
    while (!marks_.empty()) {
      const std::size_t mark = pop_mark();
      const bool takes_pairs = mark > 0 && !stack_[mark - 1].is_array();
      if (takes_pairs && (stack_.size() - mark) % 2 != 0) stack_.pop_back();
      if (mark > 0 && stack_[mark - 1].container() != nullptr) move_into(stack_[mark - 1], mark);
      stack_.resize(mark);
    }
    return stack_.empty() ? Json() : stack_[0];
  }

  std::string_view bytes_;
  JsonStore& store_;
  std::size_t position_ = 0;
  bool is_whole_ = true;
  std::vector<Json> stack_;
  std::vector<std::size_t> marks_;  // Sizes that the stack has had.
  std::vector<Json> memo_;
};

// Counts the values that the container stands for, and throws if they are too many or too deep. A
// container that holds itself is infinitely deep.
void measure(JsonContainer& container, int depth, std::uint64_t max_size) {
  if (depth + container.nesting > kMaxNesting)
    reject("it is nested more than ", kMaxNesting, " deep");
  if (container.expanded_size != 0) return;
  std::uint64_t size = 1;
  int nesting = 0;
  for (const Json value : container.contents) {
    if (JsonContainer* const inner = value.container()) {
      measure(*inner, depth + 1, max_size);
      size += inner->expanded_size;
      nesting = std::max(nesting, inner->nesting + 1);
    } else {
      size += 1 + value.text().size() / kTextBytesPerValue;
    }
    if (size > max_size) reject("it stands for more than ", kMaxGrowth, " times its size");
  }
  container.expanded_size = size;
  container.nesting = nesting;
}

std::string read_whole_pickle(const Source& source) {
  std::string bytes;
  std::size_t size = 0;
  while (size == bytes.size()) {
    if (size > kMaxPickleBytes) reject("a pickle may have ", kMaxPickleBytes / kMiB, " MiB");
    bytes.resize(std::min(std::max(2 * size, 128 * kKiB), kMaxPickleBytes + 1));
    size += source.read(size, std::span(bytes).subspan(size));
  }
  bytes.resize(size);
  return bytes;
}

}  // namespace

std::string visit_pickle(const Source& source, JsonVisitor& visitor) {
  const std::string bytes = read_whole_pickle(source);
  JsonStore store;
  Unpickler unpickler(bytes, store);
  const Json document = unpickler.load();
  if (document.container() != nullptr) measure(*document.container(), 1, kMaxGrowth * bytes.size());
  document.for_each_member([&](std::string_view key, Json value) {
    if (!value.is_array() || !visitor.opens(key)) return visitor.member(key, value);
    for (const Json item : value.items()) {
      bool is_kept = true;
      item.for_each_member([&](std::string_view name, Json member) {
        if (is_kept && member.is_text()) is_kept = visitor.keeps(name, member.text());
      });
      if (is_kept) visitor.item(item);
    }
  });
  return unpickler.is_whole() ? "" : cat("it ends early, at byte ", bytes.size());
}

}  // namespace stretto::detail::trace
