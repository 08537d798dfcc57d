#include "collectives/supervised_call.h"

#include <algorithm>

#include "base/errors.h"

namespace stretto::detail {
namespace {

std::string describe(const GroupState& members, const Call& call) {
  return describe(members.global(call.signature), std::max(call.in.count, call.out.count),
                  call.tag);
}

std::string accounts(const GroupState& members, const std::vector<int>& ranks) {
  constexpr std::size_t kMaxAccounts = 3;
  std::string text;
  for (std::size_t i = 0; i < std::min(ranks.size(), kMaxAccounts); ++i) {
    text += " " + describe_process(*members[ranks[i]].process, members.global(ranks[i]));
  }
  return text;
}

bool went_badly(ExitState exit_state) {
  return exit_state == ExitState::kKilled || exit_state == ExitState::kError;
}

}  // namespace

Error lose_ranks(GroupState& members, const std::string& where, const Call& call,
                 const std::vector<int>& gone) {
  for (const int rank : gone) {
    if (const auto cause = members.cause_at(rank)) return members.fail(*cause);
  }
  std::string fates;
  std::vector<int> worst_first;
  for (const ExitState exit_state :
       {ExitState::kKilled, ExitState::kError, ExitState::kClean, ExitState::kRunning}) {
    std::vector<int> ranks;
    std::ranges::copy_if(gone, std::back_inserter(ranks), [&](int rank) {
      return members.end_of(rank) == exit_state && std::ranges::count(worst_first, rank) == 0;
    });
    if (ranks.empty()) continue;
    fates += (fates.empty() ? "" : " and ") + fate_of(members.global(ranks), exit_state);
    worst_first.insert(worst_first.end(), ranks.begin(), ranks.end());
  }
  // A rank may change its fate between two of those looks, and so be in none of them.
  if (fates.empty()) fates = fate_of(members.global(gone), ExitState::kRunning);
  return members.fail(
      Error(ErrorKind::kRankLost, cat(where, ": ", fates, ", so ", describe(members, call),
                                      " cannot finish.", accounts(members, worst_first))));
}

// A rank may post and then leave, so what is gone is noted before the last look, not after it.
Progress SupervisedCall::inspect(Interest interest) {
  std::vector<int> gone;
  for (int rank = 0; rank < members_.size(); ++rank) {
    if (rank != members_.rank() && members_.gone(rank)) gone.push_back(rank);
  }
  const bool error_pending = members_.error_pending();
  if (const Progress progress = advance(); progress != Progress::kBlocked) return progress;
  if (error_pending) members_.check();
  if (gone.empty() && interest != Interest::kAwaited) {
    timing_ = false;
    return Progress::kBlocked;
  }
  const Awaiting now = situation();
  if (now.call == nullptr || now.missing.empty()) return Progress::kBlocked;
  if (interest != Interest::kNone) check_lost(now, std::move(gone));
  if (interest == Interest::kAwaited) check_time(now);
  return Progress::kBlocked;
}

void SupervisedCall::check_lost(const Awaiting& now, std::vector<int> gone) {
  // A rank that died while this round was incomplete has not finished the call.
  std::erase_if(gone, [&](int rank) {
    return std::ranges::count(now.missing, rank) == 0 &&
           !(now.all_take_part && went_badly(members_.end_of(rank)));
  });
  if (now.any && (now.call->only_deaths || gone.size() < now.missing.size())) {
    std::erase_if(gone, [&](int rank) { return !went_badly(members_.end_of(rank)); });
  }
  if (gone.empty()) return;
  members_.check();
  throw lose_ranks(members_, now.where, *now.call, gone);
}

void SupervisedCall::check_time(const Awaiting& now) {
  const auto time = Clock::now();
  if (!std::exchange(timing_, true) || headway_ != now.headway) since_ = time;
  headway_ = now.headway;
  const bool own_limit = now.call->timeout != Duration(0);
  const Duration timeout = own_limit ? now.call->timeout : members_.timeout();
  const auto story = [&](Duration waited) {
    std::string text =
        cat(seconds(waited), " in ", describe(members_, *now.call), " waiting for ",
            now.any ? "any of " : "", rank_list(members_.global(now.missing)), ".", now.hint);
    const std::string cycle = members_.runtime().suspected_cycle();
    if (!cycle.empty()) text += cat(" It is in a deadlock: ", cycle, ".");
    return text + accounts(members_, now.missing);
  };
  const std::string who = cat(now.where, ": rank ", members_.global(members_.rank()));
  if (time - since_ >= timeout) {
    throw members_.fail(Error(ErrorKind::kTimeout, cat(who, " timed out after ", story(timeout))));
  }
  if (time - since_ >= warning_time(timeout) && !std::exchange(warned_, true)) {
    warn(cat(who, " has spent ", story(warning_time(timeout))));
  }
}

BlockedOn SupervisedCall::blocked_on() {
  const Awaiting now = situation();
  if (now.call == nullptr || now.missing.empty()) return {.computing = true};
  BlockedOn blocked_on = {.any = now.any,
                          .rank = members_.global(members_.rank()),
                          .call = cat(now.where, ": ", describe(members_, *now.call))};
  for (const int rank : now.missing) {
    if (now.any && members_.gone(rank)) continue;
    blocked_on.awaited.push_back({members_.global(rank), members_[rank].process->header().id});
  }
  blocked_on.computing = blocked_on.awaited.empty();
  return blocked_on;
}

Error SupervisedCall::give_up(const Error& cause) {
  const std::string who = cat("rank ", members_.global(members_.rank()), " gave up: ");
  return members_.fail(Error(
      cause.kind(),
      cat(situation().where, ": ", cause.kind() == ErrorKind::kDeadlock ? "" : who, cause.what())));
}

}  // namespace stretto::detail
