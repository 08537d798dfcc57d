#include "status/process_report.h"

#include <algorithm>

#include "base/text.h"
#include "status/status_page.h"

namespace stretto::detail {

ProcessDescription describe_process(const Process& process, int global_rank) {
  StatusPage& page = StatusPage::of(process);
  std::string text = cat("Rank ", global_rank, " (pid ", process.header().pid, ")");
  if (process.exit_state() == ExitState::kRunning) {
    auto waits = read_waits(process);
    if (process.stopped()) {
      text += " is stopped, by a signal or a debugger. It";
    } else if (waits && !waits->own().calls.empty()) {
      text += cat(" is itself waiting in ", waits->own().calls[0].text, ". It");
    }
  }
  const LastCalls calls = page.record.last_calls(3);
  text += calls.text.empty() ? " has made no call."
                             : cat(" last called, newest first: ", calls.text, ".");
  if (const auto error = page.last_error.read()) text += cat(" Its last error: ", error->view());

  std::string lines;
  if (const SiteText site = read_site(process, calls.newest_site); site.is_known()) {
    lines = cat("\n  rank ", global_rank, " made its last call from ", site.describe());
  }
  return {text, lines + describe_exception(global_rank, read_exception(process))};
}

std::string describe_exception(int global_rank, std::string_view exception) {
  return exception.empty() ? "" : cat("\n  rank ", global_rank, " raised ", exception);
}

std::vector<std::pair<std::vector<int>, std::string>> group_stacks(
    const std::map<int, std::string>& stacks) {
  std::vector<std::pair<std::vector<int>, std::string>> groups;
  std::map<std::string_view, std::size_t> positions;
  for (const auto& [rank, stack] : stacks) {
    if (stack.empty()) continue;
    const auto [position, is_new] = positions.try_emplace(stack, groups.size());
    if (is_new) groups.emplace_back(std::vector<int>(), stack);
    groups[position->second].first.push_back(rank);
  }
  std::ranges::stable_sort(groups, {}, [](const auto& group) { return group.first.size(); });
  return groups;
}

std::string describe_stacks(const std::map<int, std::string>& stacks, std::size_t limit) {
  std::string text;
  std::vector<int> left_out;
  for (std::size_t shown = 0; const auto& [ranks, stack] : group_stacks(stacks)) {
    if (shown++ < limit) {
      text += cat("\n  ", rank_list(ranks), ranks.size() == 1 ? " is" : " are",
                  " now here, innermost frame first:", stack);
    } else {
      left_out.insert(left_out.end(), ranks.begin(), ranks.end());
    }
  }
  if (left_out.empty()) return text;
  return cat(text, "\n  `stretto doctor --pid` also shows the stack of ", rank_list(left_out));
}

}  // namespace stretto::detail
