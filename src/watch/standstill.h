#pragma once

#include <map>
#include <vector>

#include "status/wait_graph.h"
#include "watch/comparison.h"
#include "watch/protocol.h"

namespace stretto::detail::watch {

// A call of one rank that has not finished.
struct OpenCall {
  int rank = 0;
  CallView view = {};
  const ChannelInfo* channel = nullptr;
  SiteText site = {};
  std::vector<int> absent = {};  // The global ranks that have not issued it.

  // Whether its rank needs it to finish. A receive may be posted long before that.
  bool matters() const;
  bool has_failed() const { return view.state >= CallState::kFailed; }
};

// Works out from the ranks' lists which calls are unfinished, and who waits for whom. It asks
// nothing.
//
// The calls of a backend such as NCCL return before they run, so a blocked thread is no guide
// there. A call is unfinished if its backend says so. Where nothing tells, as for NCCL's blocking
// calls, it is unfinished if some rank has not issued it, or has it behind such a call on one
// stream.
class Standstill {
 public:
  // `progress` has the latest that is known of every rank, and `lists` those that have answered.
  Standstill(const Channels& channels, const ProgressByRank& progress,
             const std::map<int, CallList>& lists);

  // By rank, and in the order of issue.
  const std::map<int, std::vector<OpenCall>>& open_calls() const { return open_; }

  // The waits of the ranks that have stood still for `least_time`, by rank. A rank counts as unable
  // to issue a call if its threads are in `least_state` or a more stuck one.
  WaitGraph waits(Duration least_time, ThreadState least_state) const;

 private:
  bool has_issued(int rank, const OpenCall& call) const;
  void drop_unobserved_that_have_run();
  std::vector<const OpenCall*> first_calls_of(int rank) const;
  ThreadState state_of(int rank, bool on_stream) const;
  bool is_stuck_behind_earlier_call(int rank, const OpenCall& call, Duration least_time,
                                    ThreadState least_state) const;

  const ProgressByRank& progress_;
  const std::map<int, CallList>& lists_;
  std::map<int, std::vector<OpenCall>> open_;
};

}  // namespace stretto::detail::watch
