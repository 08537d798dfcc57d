#include "group/supervisor.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/text.h"

namespace stretto::detail {
namespace {

using Participants = Awaiting::Participants;

// A dead rank that is not awaited may have done its part of a collective across hosts. If it has
// not, the rank that awaits it fails the group, unless that rank has yet to make the call. So the
// death counts once the call has stood still for this long.
constexpr Duration kUnawaitedDeathGrace = std::chrono::seconds(2);

// How long to wait for the exit status of a rank whose interpreter is being torn down.
constexpr Duration kExitStatusGrace = std::chrono::seconds(3);

// The first reading starts the stopwatch.
Duration read_stopwatch(std::optional<Stopwatch>& stopwatch) {
  return (stopwatch ? *stopwatch : stopwatch.emplace()).elapsed();
}

template <class Value>
std::vector<int> ranks_in(const std::map<int, Value>& by_rank) {
  std::vector<int> ranks;
  ranks.reserve(by_rank.size());
  for (const auto& [rank, value] : by_rank) ranks.push_back(rank);
  return ranks;
}

}  // namespace

Supervisor::Observation Supervisor::observe() const {
  Observation seen;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank == group_.rank()) continue;
    const PeerState state = group_.state_of(rank);
    if (state != PeerState::kActive) seen.gone[rank] = state;
  }
  seen.error_pending = group_.error_pending();
  return seen;
}

void Supervisor::check(const Awaiting& awaiting, const Observation& seen, bool timed) {
  if (seen.error_pending) group_.throw_if_error();
  if (const auto reason = group_.reason_to_give_up()) throw give_up(awaiting, *reason);
  if (!standstill_ || standstill_->progress != awaiting.progress) {
    standstill_ = std::make_unique<Standstill>(Standstill{awaiting.progress});
  }
  check_lost(awaiting, seen.gone);
  if (timed) {
    check_time(awaiting);
  } else {
    standstill_->waited.reset();
    standstill_->inquiry = nullptr;
  }
}

PeerStates Supervisor::lost_among(const Awaiting& awaiting, const PeerStates& gone) {
  const auto is_gone = [&](int rank) { return gone.contains(rank); };
  const bool another_will_do = awaiting.any && !std::ranges::all_of(awaiting.ranks, is_gone);
  const auto is_lost = [&](int rank, PeerState state) {
    if (std::ranges::count(awaiting.ranks, rank) > 0) return ended_badly(state) || !another_will_do;
    switch (awaiting.participants) {
      case Participants::kSetUp:
        return true;
      case Participants::kLockstep:
        return ended_badly(state);
      case Participants::kOwnPace:
        return ended_badly(state) &&
               read_stopwatch(standstill_->since_death) > kUnawaitedDeathGrace;
      default:
        return false;
    }
  };
  PeerStates lost;
  for (const auto& [rank, state] : gone) {
    if (is_lost(rank, state)) lost[rank] = state;
  }
  return lost;
}

void Supervisor::check_lost(const Awaiting& awaiting, const PeerStates& gone) {
  PeerStates lost = lost_among(awaiting, gone);
  if (lost.empty()) return;
  // A rank that left because the group had failed is not the cause.
  group_.throw_if_error();
  for (const auto& [rank, state] : lost) {
    if (auto failure = group_.failure_of(rank)) throw group_.fail(std::move(*failure));
  }
  if (read_stopwatch(standstill_->since_loss) < kExitStatusGrace) {
    std::erase_if(lost, [](const auto& entry) { return entry.second == PeerState::kExiting; });
    if (lost.empty()) return;
  }
  throw group_.fail(failure_of_loss(group_, awaiting, lost, read_stopwatch(standstill_->waited)));
}

void Supervisor::check_time(const Awaiting& awaiting) {
  const Duration waited = read_stopwatch(standstill_->waited);
  const Duration timeout = awaiting.timeout != Duration(0) ? awaiting.timeout : group_.timeout();
  if (waited < (warned_ ? timeout : warning_time(timeout))) return;
  std::unique_ptr<AbsenceInquiry>& inquiry = standstill_->inquiry;
  if (!inquiry) inquiry = std::make_unique<AbsenceInquiry>(group_, awaiting, timeout);
  const std::optional<Absence> absent = inquiry->poll();
  if (!absent) return;
  inquiry = nullptr;
  const std::string who = cat("rank ", group_.global(group_.rank()), " ");
  if (waited >= timeout) {
    const std::string reason =
        cat(awaiting.participants == Participants::kSetUp ? "" : who, "timed out after ",
            describe_absence(group_, awaiting, *absent, timeout));
    throw group_.fail(
        Failure::of_call(ErrorKind::kTimeout, ranks_in(absent->ranks), awaiting.where, reason));
  }
  warned_ = true;
  warn(cat(awaiting.where, ": ", who, "has spent ",
           describe_absence(group_, awaiting, *absent, warning_time(timeout))));
}

BlockedOn Supervisor::blocked_on(Awaiting awaiting) const {
  std::vector<int>& ranks = awaiting.ranks;
  if (awaiting.any) {
    std::erase_if(ranks, [&](int rank) { return group_.state_of(rank) != PeerState::kActive; });
  }
  if (awaiting.participants == Participants::kSetUp) awaiting.call = "the set-up";
  // A call with a short timeout of its own, such as a monitored barrier, is no part of a deadlock:
  // it ends by itself, and the program may go on.
  const bool has_short_timeout =
      awaiting.timeout != Duration(0) && awaiting.timeout < group_.timeout();
  if (awaiting.call.empty() || ranks.empty() || awaiting.ends_by_itself || has_short_timeout) {
    return {.computing = true};
  }
  CallAndPeers blocked = {
      {.rank = group_.global(group_.rank()),
       .any = awaiting.any,
       .awaited_ranks = group_.global(ranks),
       .text = describe_wait(awaiting.where, awaiting.call, group_.global(ranks), awaiting.any),
       .site = text_of_site(awaiting.sites[group_.rank()].index())},
      {}};
  for (const int rank : ranks) blocked.peers.push_back(group_.process_of(rank));
  return {.peers = std::move(blocked)};
}

Error Supervisor::give_up(const Awaiting& awaiting, const Error& cause) {
  if (cause.kind() == ErrorKind::kDeadlock) {
    return group_.fail(
        Failure::of_call(cause.kind(), awaiting.ranks, awaiting.where, cause.what()));
  }
  const int rank = group_.rank();
  return group_.fail(
      Failure::of_call(cause.kind(), {rank}, awaiting.where,
                       cat("rank ", group_.global(rank), " gave up: ", cause.what())));
}

}  // namespace stretto::detail
