#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "comm/communicator.h"
#include "group/wording.h"
#include "watch/comparison.h"
#include "watch/inquirer.h"
#include "watch/standstill.h"

namespace stretto::detail::watch {

// The one rank that asks all others about their watched calls, and tells them what is wrong.
// All ranks in it are global ones.
class Judge {
 public:
  explicit Judge(Communicator& world);
  ~Judge();
  Judge(const Judge&) = delete;
  Judge& operator=(const Judge&) = delete;

  // Asks the ranks once, and makes any report that is due. It waits for their answers.
  void run_round();
  // Whether a rank is leaving or has just gone, so that the next round should not wait.
  bool is_urgent() const;

  // Takes what an earlier judge knew of the ranks that have left.
  void take_over(ProgressByRank departed);
  // Gives the next judge the last progress of the ranks that are leaving or have left, this one
  // included.
  void hand_over();

 private:
  using Calls = std::vector<const OpenCall*>;

  // The ranks that are still there, in ascending order.
  std::vector<int> active_ranks() const;
  PeerState state_of(int rank) const { return group_.state_of(in_group_.at(rank)); }
  void learn_channels(const ProgressByRank& answers);
  bool is_examination_due(const ProgressByRank& answers, bool has_changed) const;
  void update_lists(const ProgressByRank& answers);
  void examine(const ProgressByRank& answers);
  void tell(const std::vector<int>& ranks, const Report& report);
  void deliver_reports();

  // These are in judge_findings.cpp. `calls` has one entry for each rank that is in the same call.

  // Returns the cycle, if there is one.
  Cycle report_deadlock(const Standstill& standstill);
  std::vector<int> lost_ranks_needed_by(const OpenCall& call) const;
  Report loss_report(std::string subject, const Awaiting& awaiting, const std::vector<int>& lost,
                     SitesByRank sites) const;
  bool report_loss(const Calls& calls);
  void report_deaths();
  bool report_absence_if_due(const Calls& calls);
  void report_unfinished_calls(const Standstill& standstill);
  Awaiting awaiting_in(const OpenCall& call);

  GroupState& group_;
  std::map<int, int> in_group_;  // Each rank's number in the group.
  int own_rank_;
  ProcessStatus& status_;
  Inquirer inquirer_;
  Comparison comparison_;

  Channels channels_;
  ProgressByRank progress_;  // The latest of each rank, also of those that are silent or gone.
  std::map<int, CallList> lists_;
  Clock::time_point lists_time_;  // The moment at which the ages in `lists_` hold.
  std::map<int, Clock::time_point> gone_since_;
  bool is_any_leaving_ = false;
  Clock::time_point last_examination_;
  Duration examination_cost_{};
  // Each channel's first unfinished call, and since when it has been first with these ranks absent.
  struct FirstCall {
    std::uint64_t number = 0;
    bool has_absent_ranks = false;
    Clock::time_point since;
  };
  std::map<ChannelKey, FirstCall> first_calls_;
  std::set<std::string> reported_;
  std::vector<std::pair<std::vector<int>, Report>> undelivered_;
};

}  // namespace stretto::detail::watch
