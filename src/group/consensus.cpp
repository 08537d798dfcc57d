#include "group/consensus.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

namespace stretto::detail {
namespace {

using StepResult = ConsensusStep::Result;

// Takes over a decision or a higher ballot that another rank has got to.
std::optional<StepResult> catch_up(Vote& own, const Vote& other) {
  if (other.round > own.round) {
    own = {.round = other.round, .last_outcome = other.last_outcome};
    return StepResult::kDecided;
  }
  if (other.round < own.round || other.ballot <= own.ballot) return std::nullopt;
  own.ballot = other.ballot;
  return StepResult::kMoved;
}

// Whether the vote has accepted a proposal in the round and ballot that `own` is in.
bool has_accepted(const Vote& vote, const Vote& own) {
  return vote.round == own.round && vote.accepted && vote.accepted->ballot == own.ballot;
}

ConsensusStep follow(Vote& own, int rank, const Voter& coordinator) {
  if (const auto result = catch_up(own, coordinator.vote)) return {*result};
  if (coordinator.vote.is_final || coordinator.is_suspected) {
    ++own.ballot;
    return {StepResult::kMoved};
  }
  if (has_accepted(coordinator.vote, own) && !has_accepted(own, own)) {
    own.accepted = coordinator.vote.accepted;
    return {StepResult::kMoved};
  }
  return {.result = StepResult::kWaiting, .awaited = {rank}};
}

Outcome outcome_to_propose(const Vote& own, const std::map<int, Voter>& voters,
                           std::vector<int> present) {
  std::optional<Proposal> highest;
  for (const auto& [rank, voter] : voters) {
    const std::optional<Proposal>& accepted = voter.vote.accepted;
    if (voter.vote.round != own.round || !accepted) continue;
    if (!highest || accepted->ballot > highest->ballot) highest = accepted;
  }
  if (highest) return highest->outcome;
  const auto has_set_up = [&](int rank) { return voters.at(rank).vote.has_set_up; };
  const bool all_have_set_up =
      present.size() == voters.size() && std::ranges::all_of(present, has_set_up);
  return {std::move(present), all_have_set_up};
}

ConsensusStep coordinate(Vote& own, const std::map<int, Voter>& voters) {
  for (const auto& [rank, voter] : voters) {
    if (const auto result = catch_up(own, voter.vote)) return {*result};
  }
  const bool has_proposed = has_accepted(own, own);
  ConsensusStep step = {StepResult::kWaiting};
  for (const auto& [rank, voter] : voters) {
    const Vote& vote = voter.vote;
    if (vote.is_final) continue;
    const bool is_in_ballot =
        vote.round == own.round && vote.has_joined && vote.ballot == own.ballot;
    if (voter.is_suspected) {
      step.suspected.push_back(rank);
    } else if (has_proposed ? has_accepted(vote, own) : is_in_ballot) {
      step.present.push_back(rank);
    } else {
      step.awaited.push_back(rank);
    }
  }
  if (!step.awaited.empty()) return step;
  if (step.present.size() <= step.suspected.size()) {
    step.result = StepResult::kNoMajority;
    return step;
  }
  if (own.accepted && has_proposed) {
    own = {.round = own.round + 1, .last_outcome = own.accepted->outcome};
    return {StepResult::kDecided};
  }
  own.accepted = {own.ballot, outcome_to_propose(own, voters, std::move(step.present))};
  return {StepResult::kMoved};
}

}  // namespace

ConsensusStep advance_consensus(int self, Vote& own, const std::function<Voter(int rank)>& read) {
  const std::vector<int>& ranks = own.last_outcome.members;
  const int coordinator = ranks[own.ballot % ranks.size()];
  if (coordinator != self) return follow(own, coordinator, read(coordinator));
  std::map<int, Voter> voters;
  for (const int rank : ranks) voters[rank] = rank == self ? Voter{own} : read(rank);
  return coordinate(own, voters);
}

}  // namespace stretto::detail
