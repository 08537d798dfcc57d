#include "sched/status_page.h"

#include <algorithm>

namespace stretto::detail {

std::string describe_process(const Process& process, int rank) {
  StatusPage& status_page = StatusPage::of(process);
  const auto wait_state = status_page.wait_state.read();
  const auto error = status_page.last_error.read();
  const bool alive = process.exit_state() == ExitState::kRunning;
  std::string text = cat("Rank ", rank, " (pid ", process.header().pid, ")");
  if (alive && process.stopped()) {
    text += " is stopped, by a signal or a debugger. It";
  } else if (alive && wait_state && wait_state->episode != 0 && wait_state->item_count > 0) {
    text += cat(" is itself waiting in ", wait_state->items[0].call.view(), ". It");
  }
  const std::string calls = status_page.record.last_calls(3);
  text += calls.empty() ? " has made no call." : cat(" last called, newest first: ", calls, ".");
  if (error) text += cat(" Its last error: ", error->view());
  return text;
}

}  // namespace stretto::detail
