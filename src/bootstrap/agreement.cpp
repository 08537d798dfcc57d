#include "bootstrap/agreement.h"

#include <algorithm>
#include <memory>
#include <thread>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"
#include "bootstrap/set_up_wait.h"
#include "group/absence.h"
#include "group/supervisor.h"
#include "group/wording.h"

namespace stretto::detail {
namespace {

using ConsensusResult = ConsensusStep::Result;

constexpr Duration kFirstPause = std::chrono::microseconds(50);
// A healthy rank answers sooner than this.
constexpr Duration kSlowAnswer = std::chrono::milliseconds(250);
// The proof of a death, or a decision, may arrive this much later than the end of a connection.
constexpr Duration kTimeForProof = std::chrono::seconds(1);

}  // namespace

// Polls every tick for as long as the rank waits. As a task it is seen by the search for deadlocks,
// which matters when a survivor is blocked in a call of another group, and waits for this rank.
class Agreement::LongWait final : public StateMachine {
 public:
  explicit LongWait(Agreement& agreement)
      : agreement_(agreement), site_(site_of_set_up(agreement.runtime_)) {}

  Progress advance() override { return Progress::kBlocked; }

  Progress inspect(Interest /*interest*/) override {
    const std::vector<int> awaited = agreement_.step_.awaited;
    agreement_.poll();
    if (agreement_.step_.result != ConsensusResult::kWaiting) return Progress::kDone;
    return agreement_.step_.awaited == awaited ? Progress::kBlocked : Progress::kMoved;
  }

  BlockedOn blocked_on() override {
    GroupState& group = agreement_.group_;
    return Supervisor(group).blocked_on({.where = group.label(),
                                         .call = "shrink()",
                                         .sites = {{group.rank(), site_}},
                                         .ranks = agreement_.step_.awaited});
  }

 private:
  Agreement& agreement_;
  Site site_;
};

Agreement::Agreement(const GroupParts& parts)
    : parts_(parts),
      group_(*parts.state),
      runtime_(parts.shm->runtime()),
      where_(group_.label() + ", shrink"),
      reader_(parts),
      own_(parts.shm_peers->vote_of(group_.rank())) {
  if (own_.round == 0) own_.last_outcome.members = iota(group_.size());
}

Outcome Agreement::decide(bool has_set_up) try {
  check_membership();
  own_.has_joined = true;
  own_.has_set_up = has_set_up;
  publish();
  await_decision();
  check_membership();
  const std::vector<int>& members = own_.last_outcome.members;
  std::vector<int> lost = iota(group_.size());
  std::erase_if(lost, [&](int rank) { return std::ranges::binary_search(members, rank); });
  if (!lost.empty()) {
    group_.fail(failure_of(ErrorKind::kRankLost, lost, cat("it has lost ", names(lost), ".")));
  }
  return own_.last_outcome;
} catch (...) {
  // A rank that has withdrawn may try again, unless it has voted for a group that it now drops.
  if (!has_withdrawn_ || has_set_up) give_up_for_good();
  throw;
}

void Agreement::await_decision() {
  in_round_ = Stopwatch();
  step_ = {ConsensusResult::kMoved};
  for (Duration pause = kFirstPause;; poll()) {
    if (step_.result == ConsensusResult::kMoved || step_.result == ConsensusResult::kDecided) {
      runtime_.check_interrupt();
      if (step_.result == ConsensusResult::kDecided) return;
      pause = kFirstPause;
    } else if (pause < kTick || step_.result == ConsensusResult::kNoMajority) {
      std::this_thread::sleep_for(std::exchange(pause, std::min(pause * 5 / 4, kTick)));
      if (parts_.net) parts_.net->network()->poll();
    } else {
      await_as_task();
      if (step_.result == ConsensusResult::kDecided) return;
      pause = kFirstPause;
    }
  }
}

void Agreement::await_as_task() try {
  Submission submission = {.kind = TaskKind::kCollective, .fails_last = true};
  submission.state_machine = std::make_unique<LongWait>(*this);
  runtime_.scheduler().submit(std::move(submission))->wait();
} catch (const Error& error) {
  if (error.kind() != ErrorKind::kDeadlock || has_withdrawn_) throw;
  withdraw({}, Failure::of_call(error.kind(), step_.awaited, where_, error.what()));
}

void Agreement::poll() {
  seen_.clear();
  step_ = advance_consensus(group_.rank(), own_, [this](int rank) { return read(rank); });
  // The failure goes out before the vote, so whoever learns the decision has heard of it.
  if (auto pending = group_.peek_failure()) group_.fail(std::move(*pending));
  if (step_.result == ConsensusResult::kDecided) return publish();
  read_all_if_useful();
  fail_group_if_a_rank_is_lost();
  if (step_.result == ConsensusResult::kMoved || group_.is_closed()) publish();
  check_withdrawals();
  check_majority();
  check_time();
}

void Agreement::publish() {
  if (parts_.shm_peers->publish_vote(own_)) return;
  throw Error(
      ErrorKind::kAborted,
      cat(where_,
          group_.is_closed()
              ? ": the group has been destroyed"
              : ": this rank has given up an earlier shrink, so the others go on without it"));
}

void Agreement::give_up_for_good() noexcept try {
  Vote last = parts_.shm_peers->vote_of(group_.rank());
  last.is_final = true;
  parts_.shm_peers->publish_vote(last);
  const int rank = group_.rank();
  group_.fail(failure_of(ErrorKind::kAborted, {rank}, names({rank}) + " gave up"));
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the peers will time out.
}

Voter Agreement::read(int rank) {
  if (!seen_.contains(rank)) seen_[rank] = reader_.read(rank);
  return seen_[rank];
}

// Most ranks read only the coordinator, which saves connections. A rank reads all others in two
// cases. If one is silent, the link to more may be cut, and their silences are best timed together.
// If the group has failed for another cause than a loss, the rank must find out whether any is
// lost.
void Agreement::read_all_if_useful() {
  if (in_round_.elapsed() < kSlowAnswer) return;
  if (reader_.longest_silence() < kSlowAnswer && !has_failed_without_a_loss()) return;
  for (const int rank : own_.last_outcome.members) {
    if (rank != group_.rank()) read(rank);
  }
}

// Another survivor may be blocked in a call that does not need the lost rank. Failing the group
// ends that call, so that this survivor can call shrink too.
void Agreement::fail_group_if_a_rank_is_lost() {
  if (group_.has_ended()) return;
  PeerStates gone = Supervisor(group_).observe().gone;
  std::erase_if(gone, [](const auto& entry) { return entry.second == PeerState::kFailed; });
  std::vector<int> silent;
  for (const auto& [rank, voter] : seen_) {
    if (voter.is_suspected) silent.push_back(rank);
  }
  if (!gone.empty()) {
    group_.fail(failure_of_loss(group_, {.where = where_}, gone, Duration(0)));
  } else if (!silent.empty()) {
    group_.fail(failure_of(ErrorKind::kRankLost, silent,
                           cat("there is no answer from ", names(silent), ".")));
  }
}

bool Agreement::has_failed_without_a_loss() const {
  const std::optional<Failure> cause = group_.peek_failure();
  return cause && cause->kind != ErrorKind::kRankLost &&
         std::ssize(own_.last_outcome.members) == group_.size();
}

void Agreement::check_withdrawals() {
  for (const auto& [rank, voter] : seen_) {
    const Withdrawal& theirs = voter.vote.withdrawal;
    if (voter.vote.round != own_.round || theirs.count <= own_.withdrawal.count) continue;
    if (!std::ranges::binary_search(theirs.also_raised_by, group_.rank())) continue;
    own_.withdrawal.count = theirs.count - 1;
    withdraw(theirs.also_raised_by, Failure::decode(theirs.failure));
  }
}

void Agreement::check_majority() {
  if (step_.result != ConsensusResult::kNoMajority) return without_majority_.reset();
  if (!without_majority_) without_majority_.emplace();
  if (without_majority_->elapsed() < kTimeForProof) return;
  withdraw(step_.present,
           failure_of(ErrorKind::kRankLost, step_.suspected,
                      cat(names(step_.present),
                          " cannot go on without a majority. There is no proof that ",
                          names(step_.suspected), " died, since a cut link looks the same.")));
}

void Agreement::check_time() {
  // It takes this long to tell a rank that is late from one that is lost, so no limit is shorter.
  constexpr Duration kShortestLimit = kSilenceLimit + kTimeForProof;
  const Duration waited = in_round_.elapsed() - kShortestLimit;
  if (waited < Duration(0)) return;
  const std::vector<int> voters = own_.last_outcome.members;
  std::vector<int> absent = step_.awaited;
  std::erase_if(absent, [&](int rank) {
    return seen_[rank].vote.round == own_.round && seen_[rank].vote.has_joined;
  });
  const Duration timeout = group_.timeout();
  if (absent.empty()) {
    // The coordinator may join a whole timeout after this rank, and then wait for a timeout of its
    // own, so this rank waits twice as long.
    if (waited / 2 < kShortestLimit + timeout) return;
    withdraw(voters, failure_of(ErrorKind::kTimeout, step_.awaited,
                                "timed out, because the ranks differ in whom they can reach."));
  }
  const auto is_lost = [](const auto& entry) {
    return entry.second.is_suspected || entry.second.vote.is_final;
  };
  if (has_failed_without_a_loss() && std::ranges::none_of(seen_, is_lost) &&
      reader_.longest_silence() < kSlowAnswer) {
    withdraw(voters, group_.peek_failure().value_or(Failure()));
  }
  const auto describe = [&](Duration time) {
    return cat(seconds(time), " waiting for ", names(absent), " to call shrink.");
  };
  if (waited > timeout) {
    withdraw(voters,
             failure_of(ErrorKind::kTimeout, absent, "timed out after " + describe(timeout)));
  }
  if (waited > warning_time(timeout) && !std::exchange(has_warned_, true)) {
    warn(cat(where_, ": ", names({group_.rank()}), " has spent ", describe(warning_time(timeout))));
  }
}

void Agreement::check_membership() {
  const int rank = group_.rank();
  const std::vector<int>& members = own_.last_outcome.members;
  if (std::ranges::binary_search(members, rank)) return;
  withdraw({}, failure_of(ErrorKind::kRankLost, {rank},
                          cat(names({rank}), " could not be reached, so ", names(members),
                              " went on without it.")));
}

void Agreement::withdraw(std::vector<int> also_raised_by, Failure failure) {
  group_.fail(failure);
  has_withdrawn_ = true;
  own_.has_joined = false;
  own_.withdrawal = {own_.withdrawal.count + 1, std::move(also_raised_by), failure.encode()};
  parts_.shm_peers->publish_vote(own_);
  failure.global_ranks = group_.global(failure.ranks);
  throw failure.error();
}

Failure Agreement::failure_of(ErrorKind kind, std::vector<int> ranks,
                              const std::string& reason) const {
  const std::optional<Failure> cause = group_.peek_failure();
  return Failure::of_call(kind, std::move(ranks), where_,
                          cause ? cat(reason, "\n  The first cause: ", cause->text) : reason);
}

std::string Agreement::names(const std::vector<int>& ranks) const {
  return rank_list(group_.global(ranks));
}

}  // namespace stretto::detail
