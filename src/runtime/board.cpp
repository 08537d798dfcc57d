#include "runtime/board.h"

#include <algorithm>

namespace stretto::detail {

std::string account_of(const Process& process, int rank) {
  Board& board = Board::of(process);
  const auto blockage = board.blockage.read();
  const auto error = board.last_error.read();
  const bool alive = process.life() == Life::kAlive;
  std::string text = cat("Rank ", rank, " (pid ", process.root().pid, ")");
  if (alive && process.stopped()) {
    text += " is stopped, by a signal or a debugger. It";
  } else if (alive && blockage && blockage->episode != 0 && blockage->item_count > 0) {
    text += cat(" is itself waiting in ", blockage->items[0].call.view(), ". It");
  }
  const std::string calls = board.record.last_calls(3);
  text += calls.empty() ? " has made no call." : cat(" last called, newest first: ", calls, ".");
  if (error) text += cat(" Its last error: ", error->view());
  return text;
}

}  // namespace stretto::detail
