#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "status/blocked_call.h"
#include "status/status_page.h"

namespace stretto::detail {

// Finds out whether one long wait is part of a cycle of waits among the processes of a host.
//
// At intervals, a blocked process polls all its calls and publishes whom they await. A process is
// stuck if each of those calls awaits a stuck process; one that is running, or unknown, is not. A
// single reading proves nothing, because the awaited data may have been posted and not yet noticed.
// So the cycle stands only after each stuck process has published two more polls within the same
// episode: the second of those polls began after all of them had stopped posting, and still found
// nothing to do.
class DeadlockDetector {
 public:
  explicit DeadlockDetector(ProcessStatus& status) : status_(status) {}
  ~DeadlockDetector() { withdraw(); }
  DeadlockDetector(const DeadlockDetector&) = delete;
  DeadlockDetector& operator=(const DeadlockDetector&) = delete;

  // Ends the episode, because something has moved.
  void withdraw();

  // Publishes `calls`, which are all that this process is blocked in, and looks for a cycle.
  // `alone` means that no other thread of the program could make a call. Returns the cycle if it
  // can never be broken. If some other thread could break it, it is only printed, once.
  std::optional<std::string> poll(const std::vector<BlockedCall>& calls, bool alone);

  // The cycle, if another process has found this wait to be part of one.
  std::optional<std::string> cycle_found_by_peer() const;

  // The wait-for graph. Its keys are the ids of the processes.
  using Graph = std::map<std::uint64_t, BlockedProcess>;

 private:
  std::uint64_t own_id() const { return status_.endpoint().address().id; }
  bool publish(const std::vector<BlockedCall>& calls, bool alone);
  Graph read_graph() const;
  bool confirmed(const Graph& stuck);

  ProcessStatus& status_;
  std::uint64_t episode_ = 0;
  std::uint64_t polls_ = 0;
  bool printed_ = false;
  Graph suspects_;
};

}  // namespace stretto::detail
