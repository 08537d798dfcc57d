#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/stopwatch.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/vote_reader.h"
#include "group/consensus.h"

namespace stretto::detail {

// Runs rounds of a group's consensus for this rank: it publishes the rank's votes, waits for those
// of others, and words the errors. It works in a group that has failed, and needs no store.
class Agreement {
 public:
  // The rank carries on from its last vote, so earlier Agreements on the group still count.
  explicit Agreement(const GroupParts& parts);

  // Blocks until the next round is decided, and returns an outcome of which this rank is a member.
  // If that leaves a rank out, or if this throws, the group has failed.
  Outcome decide(bool has_set_up);

  // Makes this rank's vote final, so that the others go on without it.
  void give_up_for_good() noexcept;

 private:
  class LongWait;

  void await_decision();
  void await_as_task();
  // Takes one step, without waiting, and leaves its result in `step_`.
  void poll();
  void publish();
  Voter read(int rank);
  void read_all_if_useful();
  void fail_group_if_a_rank_is_lost();
  bool has_failed_without_a_loss() const;

  // These throw if the round cannot be decided.
  void check_withdrawals();
  void check_majority();
  void check_time();
  void check_membership();
  [[noreturn]] void withdraw(std::vector<int> also_raised_by, Failure failure);

  Failure failure_of(ErrorKind kind, std::vector<int> ranks, const std::string& reason) const;
  std::string names(const std::vector<int>& ranks) const;

  const GroupParts& parts_;
  GroupState& group_;
  Runtime& runtime_;
  std::string where_;
  VoteReader reader_;
  Vote own_;
  ConsensusStep step_;
  std::map<int, Voter> seen_;  // What the last poll has read, by rank.
  Stopwatch in_round_;
  std::optional<Stopwatch> without_majority_;
  bool has_warned_ = false;
  bool has_withdrawn_ = false;
};

}  // namespace stretto::detail
