#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "sched/state_machine.h"
#include "sched/status_page.h"

namespace stretto::detail {

class Runtime;

// Finds out whether one long wait is part of a ring of waits.
//
// Every tick, a blocked process polls all that it has under way and publishes whom it awaits. A
// process is stuck if each of those items awaits a stuck process; one that is running, or unknown,
// is not. A single reading proves nothing, because the awaited data may have been posted and not
// yet noticed. So the cycle stands only after each stuck process has published two more polls
// within the same episode: the second of those polls began after all of them had stopped posting,
// and still found nothing to do.
class DeadlockDetector {
 public:
  explicit DeadlockDetector(Runtime& runtime) : runtime_(runtime) {}
  ~DeadlockDetector() { withdraw(); }
  DeadlockDetector(const DeadlockDetector&) = delete;
  DeadlockDetector& operator=(const DeadlockDetector&) = delete;

  // Something moved.
  void withdraw();

  // Returns the cycle if it can never be broken. If only some other thread could break it, prints
  // it once and leaves it with the runtime for the timeout's message.
  std::optional<std::string> poll(const std::vector<BlockedOn>& blocked, bool alone);

  // The cycle, if another process has found this wait to be part of one.
  std::optional<std::string> deadlock_report_of_peers() const;

  using Graph = std::map<std::uint64_t, WaitState>;  // By process.

 private:
  bool publish(const std::vector<BlockedOn>& blocked, bool alone);
  Graph read_graph() const;
  bool confirmed(const Graph& stuck);

  Runtime& runtime_;
  std::uint64_t episode_ = 0;
  std::uint64_t polls_ = 0;
  bool printed_ = false;
  Graph suspects_;
};

// "group "dp", call 3: barrier(), for ranks 1-2".
std::string describe(const BlockedOn& blocked_on);

}  // namespace stretto::detail
