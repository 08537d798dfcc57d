#pragma once

#include <future>
#include <map>
#include <optional>
#include <string>

#include "base/stopwatch.h"
#include "group/awaiting.h"
#include "group/group_state.h"

namespace stretto::detail {

// How long a call waits before it is reported in a warning.
Duration warning_time(Duration timeout);

// What has been found out about the ranks that a call has waited too long for.
struct Absence {
  // By group rank. A rank that was asked over the network and has not replied has no status.
  std::map<int, std::optional<PeerStatus>> ranks = {};
  // These two are by global rank.
  std::map<int, std::string> stacks = {};
  SitesByRank present = {};  // The sites of the ranks that have said that they are in the call.
};

// Asks the ranks that may be at fault for their status, and then the absent ones for their stacks.
// Across hosts a rank awaits only its next partner, who may in turn be waiting for another, so all
// ranks are asked, and those that have started the call are left out.
class AbsenceInquiry {
 public:
  AbsenceInquiry(const GroupState& group, const Awaiting& awaiting, Duration timeout);

  // There is no result until all have replied, or have had time to. Call it several times a second.
  std::optional<Absence> poll();

 private:
  bool have_statuses_come();
  void take_statuses();
  void ask_for_stacks();

  const GroupState& group_;
  std::optional<std::uint64_t> number_;  // Awaiting::number, if all ranks are asked.
  Duration reply_limit_;
  Stopwatch since_asking_;
  std::map<int, std::future<PeerStatus>> statuses_;
  std::map<int, PendingAnswer> reports_;
  std::optional<Absence> absence_;
};

}  // namespace stretto::detail
