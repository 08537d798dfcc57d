// Describes what a Python program's threads are doing, from a thread that is not one of them.
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/text.h"
#include "torch/python_frames.h"
#include "torch/sites.h"

namespace stretto::adapter {
namespace {

using detail::cat;

constexpr std::size_t kMainThreadLines = 20;
constexpr std::size_t kOtherThreadLines = 8;
constexpr std::size_t kMaxOtherThreads = 4;
// Of the frames inside the library that the program has called, the innermost ones are shown.
constexpr std::size_t kLibraryLines = 3;

struct Stack {
  std::vector<std::string> lines;  // The innermost comes first.
  bool has_programs_frame = false;
};

// PyTorch's and the standard library's frames between the user's are left out.
Stack read_stack(const FrameReader& reader, const PyThreadState* thread) {
  Stack stack;
  std::map<const void*, std::optional<Code>> codes;
  bool has_users_frame = false;
  int frames_left = kMaxFrames;
  for (auto frame = reader.innermost(thread); frame && frames_left-- > 0;
       frame = reader.outer(*frame)) {
    const auto [entry, is_new] = codes.try_emplace(frame->code);
    std::optional<Code>& code = entry->second;
    if (is_new) code = reader.code_of(*frame);
    if (!code) continue;
    has_users_frame |= code->is_users();
    stack.has_programs_frame |= code->origin == Code::Origin::kProgram;
    if (code->is_users() || (!has_users_frame && stack.lines.size() < kLibraryLines)) {
      stack.lines.push_back(code->line_at(frame->offset()).describe());
    }
  }
  return stack;
}

// A long stack keeps its two ends.
std::string join_lines(std::vector<std::string> lines, std::size_t limit, const char* indentation) {
  if (lines.size() > limit) {
    const auto left_out = static_cast<std::ptrdiff_t>(lines.size() - limit + 1);
    const auto first = lines.begin() + static_cast<std::ptrdiff_t>(limit * 3 / 4);
    *first = cat("(", left_out, " more frames)");
    lines.erase(first + 1, first + left_out);
  }
  std::string text;
  for (const std::string& line : lines) text += cat("\n", indentation, line);
  return text;
}

}  // namespace

std::string describe_python_stacks() {
  if (!frames_are_readable()) return "";
  const FrameReader reader = FrameReader::for_any_thread();
  std::string of_main_thread;
  // The threads that have made calls come first, and equal stacks are shown once.
  std::set<std::pair<bool, std::string>> others;
  for (const auto& [state, id] : reader.threads()) {
    Stack stack = read_stack(reader, state);
    // A thread that runs may have been caught in the middle of a call or a return.
    for (int attempt = 0; attempt < 3 && stack.lines.empty(); ++attempt)
      stack = read_stack(reader, state);
    const std::string name = name_of_calling_thread(id);
    if (id == main_thread_id()) {
      of_main_thread = join_lines(stack.lines, kMainThreadLines, "    ");
    } else if (!stack.lines.empty() && (stack.has_programs_frame || !name.empty())) {
      const std::string title =
          name.empty() ? "another thread" : cat("thread \"", detail::clean_text(name, 48), "\"");
      others.emplace(name.empty(), cat("\n    and on ", title, ":",
                                       join_lines(stack.lines, kOtherThreadLines, "      ")));
    }
  }
  std::string text = of_main_thread;
  for (std::size_t shown = 0; const auto& [is_unnamed, other] : others) {
    if (shown++ == kMaxOtherThreads) return cat(text, "\n    and on further threads");
    text += other;
  }
  return text;
}

}  // namespace stretto::adapter
