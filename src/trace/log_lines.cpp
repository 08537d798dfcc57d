#include "trace/log_lines.h"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>

#include "base/errors.h"
#include "base/numbers.h"
#include "trace/pytorch_calls.h"
#include "trace/pytorch_fields.h"
#include "trace/user_frames.h"

namespace stretto::detail::trace {
namespace {

constexpr std::size_t kMaxLineBytes = 64 * kKiB;
constexpr std::size_t kMaxLogMessages = 1'000'000;
constexpr std::size_t kMaxOpenStacks = 4096;
constexpr std::size_t kMaxStackLines = 64;
constexpr std::size_t kMaxStackLineBytes = 1024;
constexpr std::size_t kNowhere = std::string_view::npos;

std::optional<std::string_view> text_after(std::string_view text, std::string_view words) {
  const std::size_t at = text.find(words);
  return at != kNowhere ? std::optional(text.substr(at + words.size())) : std::nullopt;
}

// The number after the first of these words that the text has.
std::optional<std::int64_t> number_after(std::string_view text,
                                         std::initializer_list<std::string_view> alternatives) {
  for (const std::string_view words : alternatives) {
    if (const auto rest = text_after(text, words))
      return leading_number(rest->substr(std::min(rest->find_first_not_of(' '), rest->size())));
  }
  return std::nullopt;
}

std::string_view up_to(std::string_view text, std::string_view ends) {
  return text.substr(0, text.find_first_of(ends));
}

constexpr Time kDay = 86'400'000'000'000;

// When a date such as 1104, the 4th of November, begins in a leap year. The year begins at kDay,
// since zero means no time.
constexpr Time start_of_date(std::int64_t date) {
  constexpr std::array kDaysBefore = {0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335};
  return (kDaysBefore.at(date / 100 - 1) + date % 100) * kDay;
}

// Reads a time such as "[E1104 09:15:42.1". The month may have one digit.
Time time_in(std::string_view message) {
  std::string_view rest = text_after(message, "[E").value_or("");
  std::array<std::int64_t, 4> numbers{};
  for (std::int64_t& number : numbers) {
    number = leading_number(rest).value_or(-1);
    if (number < 0 || number > 1231) return 0;
    rest.remove_prefix(std::min(up_to(rest, " :.").size() + 1, rest.size()));
  }
  const auto [date, hour, minute, second] = numbers;
  if (date < 100) return 0;
  return start_of_date(date) + ((hour * 60 + minute) * 60 + second) * 1'000'000'000;
}

// Releases write "[PG 1 Rank 0]", "[PG 1 (tp) Rank 0]", "[PG ID 2 PG GUID 35(tp) Rank 0]" or
// "[TC][rank=0][name=35]".
void read_group(std::string_view text, LogMessage& message) {
  message.group_rank = to_rank(number_after(text, {"[TC][rank=", "Rank "}).value_or(-1));
  std::optional<std::string_view> rest = text_after(text, " PG GUID ");
  if (!rest) rest = text_after(text, "[PG ");
  if (!rest) rest = text_after(text, "][name=");
  if (!rest) return;
  message.group = clean_text(up_to(*rest, " (]"));
  const std::string_view brackets = rest->substr(0, rest->find(" Rank "));
  if (brackets.ends_with(')'))
    message.description = clean_text(up_to(text_after(brackets, "(").value_or(""), ")"));
}

// Reads "SeqNum=731, OpType=ALLREDUCE, NumelIn=4096, NumelOut=4096, Timeout(ms)=600000)".
Entry timed_out_call(std::string_view work) {
  // Another process may have written into the line, and then its last field is cut short.
  if (work.find(')') == kNowhere) work = work.substr(0, work.rfind(',') + 1);
  const std::string_view operation = up_to(text_after(work, "OpType=").value_or(""), ",)");
  const auto in = number_after(work, {"NumelIn="});
  const auto out = number_after(work, {"NumelOut="});
  // "COALESCED" is most often a batch of transfers, whose numbers are not those of collectives.
  Entry entry = entry_named(operation, "", in.value_or(0), out.value_or(0))
                    .value_or(unknown_entry(operation == "COALESCED"));
  if (!in || !out) entry.flags |= Entry::kNoCount;
  if (entry.op() == Op::kAllToAll) entry.flags |= Entry::kNoSplits;
  entry.number = number_after(work, {"SeqNum="}).value_or(0);
  if (entry.number == 0) entry.number = Entry::kUnknownNumber;
  entry.state = State::kQueued;
  return entry;
}

class LogScanner {
 public:
  // Processes that share a pipe may write into the middle of each other's lines, so a line is cut
  // before each rank's prefix.
  void read_line(std::string_view line) {
    constexpr std::string_view kPrefix = "[rank";
    const std::string_view launcher = line.substr(0, line.find(kPrefix));
    // Open MPI's --tag-output writes "[1,5]<stderr>:".
    const std::size_t tag_end = launcher.find("]<std");
    int rank = tag_end == kNowhere
                   ? -1
                   : to_rank(number_after(launcher.substr(0, tag_end), {","}).value_or(-1));
    std::size_t start = 0;
    for (auto at = line.find(kPrefix); at != kNowhere; at = line.find(kPrefix, at + 1)) {
      const auto next = leading_number(line.substr(at + kPrefix.size()));
      const std::size_t end = line.find_first_not_of("0123456789", at + kPrefix.size());
      if (!next || end == kNowhere || line[end] != ']') continue;
      read_piece(line.substr(start, at - start), rank, launcher);
      start = at;
      rank = to_rank(*next);
    }
    read_piece(line.substr(start), rank, launcher);
  }

  LogContents finish() && {
    for (const auto& [launcher, stack] : stacks_) close(stack);
    return std::move(contents_);
  }

 private:
  // The lines "#2 step from train.py:88" that follow a timeout. They have no rank's prefix.
  struct Stack {
    std::size_t message = 0;
    std::vector<std::string> lines = {};
  };

  void read_piece(std::string_view text, int rank, std::string_view launcher) {
    const auto size = number_after(text, {" nranks ", "world_size=", "WORLD_SIZE=", "world_size:"});
    contents_.stated_size = std::max(contents_.stated_size, to_rank(size.value_or(0)));
    // The summary that torchrun prints at a failure has lines "rank      : 5 (local_rank: 1)".
    const int listed = to_rank(number_after(text, {"rank      :"}).value_or(-1));
    contents_.highest_rank = std::max({contents_.highest_rank, rank, listed});
    if (text.find("Stack trace of the failed collective:") != kNowhere) {
      open_stack(rank, launcher);
    } else if (!stacks_.empty() && text.find(" from ") != kNowhere && text.find('#') != kNowhere) {
      add_to_stack(text);
    } else {
      read_message(text, rank);
    }
  }

  void read_message(std::string_view text, int rank) {
    LogMessage message;
    if (const auto work = text_after(text, "operation timeout: WorkNCCL(")) {
      message.timed_out = timed_out_call(*work);
    } else if (text.find("[TC]") != kNowhere &&
               text.find("Operation timed out after") != kNowhere) {
      message.timed_out = timed_out_call("");
    } else if (const auto rest = text_after(text, "ast enqueued ")) {
      const auto issued = number_after(*rest, {"work:"});
      const auto finished =
          number_after(text_after(*rest, "last completed ").value_or(""), {"work:"});
      if (!issued || !finished) return;
      message.counters = {static_cast<std::uint64_t>(std::max<std::int64_t>(*issued, 0)),
                          static_cast<std::uint64_t>(std::max<std::int64_t>(*finished, 0))};
      message.failed_call = number_after(text, {"at work:", "at NCCL work:", "work sequence id:"});
    } else {
      return read_exception(text, rank);
    }
    contents_.hides_repeats |= text.find("x across cluster]") != kNowhere;
    if (contents_.messages.size() == kMaxLogMessages)
      reject("it has more than ", kMaxLogMessages, " messages of the watchdog");
    message.rank = rank;
    message.time = time_in(text);
    const std::int64_t waited = number_after(text, {" ran for ", "timed out after "}).value_or(0);
    message.waited = to_time(__int128_t{waited} * 1'000'000);
    read_group(text, message);
    if (message.timed_out) last_timeouts_[rank] = contents_.messages.size();
    contents_.messages.push_back(std::move(message));
  }

  // The last line of a Python traceback reads "[rank2]: torch.OutOfMemoryError: CUDA out of
  // memory".
  void read_exception(std::string_view text, int rank) {
    const std::string_view rest = text_after(text, "]: ").value_or("");
    const std::string_view type = up_to(rest, ": ");
    if (rank >= 0 && (type.ends_with("Error") || type.ends_with("Exception")))
      contents_.exceptions.try_emplace(rank, clean_text(rest));
  }

  void open_stack(int rank, std::string_view launcher) {
    const auto timeout = last_timeouts_.find(rank);
    if (timeout == last_timeouts_.end()) return;
    if (stacks_.size() == kMaxOpenStacks) {
      for (const auto& [other, stack] : std::exchange(stacks_, {})) close(stack);
    }
    last_launcher_ = launcher.substr(0, kMaxStackLineBytes);
    Stack& stack = stacks_[last_launcher_];
    close(stack);
    stack = {timeout->second};
  }

  // A line belongs to the stack with the same launcher's prefix, or else to the latest.
  void add_to_stack(std::string_view line) {
    const std::size_t start = line.find('#');
    auto stack = stacks_.find(line.substr(0, start));
    if (stack == stacks_.end()) stack = stacks_.find(last_launcher_);
    std::vector<std::string>& lines = stack->second.lines;
    if (leading_number(line.substr(start + 1)) == std::ssize(lines) &&
        lines.size() < kMaxStackLines)
      lines.emplace_back(line.substr(start, kMaxStackLineBytes));
  }

  void close(const Stack& stack) {
    UserFrames found;
    for (const std::string_view line : stack.lines) {
      const std::string_view place = text_after(line, " from ").value_or("");
      const std::size_t colon = place.rfind(':');
      const auto number = static_cast<int>(leading_number(place.substr(colon + 1)).value_or(0));
      if (!found.add(
              {place.substr(0, colon), number, up_to(text_after(line, " ").value_or(""), " ")}))
        break;
    }
    if (!stack.lines.empty()) contents_.messages[stack.message].site = found.site();
  }

  LogContents contents_;
  std::map<int, std::size_t> last_timeouts_;          // By rank, an index into the messages.
  std::map<std::string, Stack, std::less<>> stacks_;  // By the launcher's prefix.
  std::string last_launcher_;
};

}  // namespace

LogContents scan_log(const Source& source) {
  LogScanner scanner;
  std::string block(256 * kKiB, 0);
  std::string line;
  for (std::uint64_t offset = 0;;) {
    const std::string_view text(block.data(), source.read(offset, block));
    // A log that several hosts append to may have holes of zeros.
    if (offset == 0 && text.substr(0, kKiB).find('\0') != kNowhere &&
        text.find("[rank") == kNowhere)
      return {};
    if (text.empty()) break;
    offset += text.size();
    for (const char c : text) {
      if (c != '\n' && c != '\r') line += c;
      if (c != '\n' && c != '\r' && line.size() < kMaxLineBytes) continue;
      scanner.read_line(line);
      line.clear();
    }
  }
  scanner.read_line(line);
  return std::move(scanner).finish();
}

void sort_by_time(std::vector<LogMessage>& messages) {
  constexpr Time kYear = 366 * kDay;
  const auto is_on_leap_day = [](const LogMessage& message) {
    return message.time >= start_of_date(229) && message.time < start_of_date(301);
  };
  const bool has_leap_day = std::ranges::any_of(messages, is_on_leap_day);
  Time latest = 0;
  for (const LogMessage& message : messages) latest = std::max(latest, message.time);
  for (LogMessage& message : messages) {
    if (message.time == 0) continue;
    const bool is_in_next_year = latest - message.time > kYear / 2;
    // Without a 29th of February, the dates before it move up to the 1st of March.
    if (!has_leap_day && message.time < start_of_date(229)) message.time += kDay;
    if (is_in_next_year) message.time += has_leap_day ? kYear : kYear - kDay;
  }
  std::ranges::stable_sort(messages, {}, &LogMessage::time);
}

}  // namespace stretto::detail::trace
