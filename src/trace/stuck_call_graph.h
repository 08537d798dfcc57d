#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "trace/faults.h"

namespace stretto::detail::trace {

// Who waits for whom, over all groups. A call is known by its index in Faults::stuck_calls.
//
// A call waits for a rank that has not issued it, and for one that has it queued behind an earlier
// call. On NCCL a rank may have issued dozens of calls beyond the one that it is really stuck in,
// so what counts is the order of each rank's unfinished calls.
class StuckCallGraph {
 public:
  // One rank's part in a stuck call.
  struct Part {
    std::size_t call;
    RankCall own;
    // Its position among the rank's parts. All transfers of a batch have the same position.
    std::size_t position;
  };

  // A rank that a call waits for, and the call that holds that rank up.
  struct Edge {
    int rank;
    const Part* held_in;  // Null if the rank waits for nobody.
  };

  StuckCallGraph(const Trace& trace, std::span<const StuckCall> calls);

  // By rank, and in the order of issue.
  const std::map<int, std::vector<Part>>& parts() const { return parts_; }
  std::span<const Part> parts_of(int rank) const;
  std::size_t position_of(RankCall participant) const { return positions_.at(participant.entry); }

  // The call that holds the rank up. Of its stuck calls that were issued by the time `before`, that
  // is the first that the program waits for, or else the oldest. It is null if there is none.
  const Part* holding_call(int rank, Time before = kMaxTime) const;
  std::vector<Edge> edges_from(std::size_t call) const;

 private:
  std::span<const StuckCall> calls_;
  std::map<int, std::vector<Part>> parts_;
  std::map<const Entry*, std::size_t> positions_;
};

}  // namespace stretto::detail::trace
