#include "hosts/multi_host_call.h"

#include "base/errors.h"
#include "call/route.h"

namespace stretto::detail {

Suspend MultiHostCall::until(int awaited, std::function<Progress()> poll) {
  awaited_ = awaited;
  poll_ = std::move(poll);
  return Suspend(paused_);
}

Suspend MultiHostCall::receive(int from, const MatchKey& key, NetBuffer& into) {
  return until(from, [this, from, key, &into, seen = std::optional<std::uint64_t>()]() mutable {
    const std::uint64_t version = group.network.version();
    const auto buffer =
        std::exchange(seen, version) != version ? group.take(from, key) : std::nullopt;
    if (buffer) into = *buffer;
    return buffer ? Progress::kDone : Progress::kBlocked;
  });
}

Suspend MultiHostCall::until_unsent(std::size_t most) {
  return until(kNobodyInParticular, [this, most] {
    return outbox_->unsent.load() <= most ? Progress::kDone : Progress::kBlocked;
  });
}

Progress MultiHostCall::advance() {
  if (group.members.failed()) group.members.check();
  if (!paused_) {
    coroutine_ = run();
    paused_ = coroutine_.handle();
  } else if (const Progress progress = poll_(); progress != Progress::kDone) {
    if (progress == Progress::kMoved) since_ = bereft_since_ = std::nullopt;
    return progress;
  }
  since_ = bereft_since_ = std::nullopt;
  paused_.resume();
  if (!coroutine_.handle().done()) return Progress::kMoved;
  coroutine_.await_resume();
  return Progress::kDone;
}

std::vector<int> MultiHostCall::missing() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group.size; ++rank) {
    if (rank == awaited_ || (awaited_ == kAnySource && rank != group.rank)) ranks.push_back(rank);
  }
  return ranks;
}

std::string MultiHostCall::describe_call() const {
  return group.set_up
             ? describe(group.global(call_->signature), longest_segment(*call_), call_->tag)
             : "the set-up";
}

// What is gone is noted before the last look, as on one host.
Progress MultiHostCall::inspect(Interest interest) {
  std::vector<int> gone;
  for (int rank = 0; rank < group.size; ++rank) {
    if (rank != group.rank && group.fate_of(rank)) gone.push_back(rank);
  }
  const bool error_pending = group.members.error_pending();
  if (const Progress progress = advance(); progress != Progress::kBlocked) return progress;
  // A rank that has failed does so for a cause of its own, and what it sent before may still come.
  if (error_pending && (line_ != nullptr || awaited_ < 0 ||
                        group.network.peer(group.setup.addresses[awaited_]).quiet)) {
    group.members.check();
  }
  if (interest != Interest::kNone) check_lost(gone);
  if (interest == Interest::kAwaited) {
    check_time();
  } else {
    since_.reset();
  }
  return Progress::kBlocked;
}

// Ranks finish a collective at different times, so one that is dead and not needed here may have
// done its part. If another needs it, that one fails the group, unless it has yet to make the call.
void MultiHostCall::check_lost(const std::vector<int>& gone) {
  constexpr Duration kPatience = std::chrono::seconds(2);
  if (gone.empty()) return;
  if (!bereft_since_) bereft_since_ = Clock::now();
  const bool stalled = line_ != nullptr && Clock::now() - *bereft_since_ > kPatience;
  const std::vector<int> needed = missing();
  const bool any_will_do =
      awaited_ == kAnySource &&
      (call_->only_deaths || (needed.size() > 1 && gone.size() < needed.size()));
  std::vector<int> lost;
  for (const int rank : gone) {
    const bool is_needed = std::ranges::count(needed, rank) > 0;
    const bool went_badly = group.fate_of(rank) >= ExitState::kError;
    if (went_badly ? is_needed || stalled : is_needed && !any_will_do) lost.push_back(rank);
  }
  if (lost.empty()) return;
  group.members.check();
  throw group.fail(loss_of(lost));
}

Error MultiHostCall::loss_of(const std::vector<int>& ranks) const {
  std::map<ExitState, std::vector<int>, std::greater<>> by_fate;
  for (const int rank : ranks)
    by_fate[group.fate_of(rank).value_or(ExitState::kKilled)].push_back(rank);
  std::string fates;
  for (const auto& [exit_state, those] : by_fate)
    fates += (fates.empty() ? "" : " and ") + fate_of(group.global(those), exit_state);
  const int worst = by_fate.begin()->second[0];
  const int local_rank = group.topology.local_rank_of(worst);
  // TCP gives up on a cut link after about a quarter of an hour.
  const bool was_silent = since_ && Clock::now() - *since_ > std::chrono::minutes(5);
  const std::string doubt = cat(" After so long a wait, its link to ",
                                group.name_of_host(group.host), " may have been cut instead.");
  return {ErrorKind::kRankLost,
          cat(where(), ": ", fates, ", so ", describe_call(), " cannot finish. ",
              group.is_local(worst)
                  ? describe_process(*group.members[local_rank].process, group.global(worst))
                  : cat("Rank ", group.global(worst), " was on ",
                        group.name_of_host(group.topology.host_of(worst)), ".",
                        was_silent ? doubt : ""))};
}

// A rank knows only its next partner, who may be waiting for another. So it calls the roll.
void MultiHostCall::check_time() {
  const auto now = Clock::now();
  if (!since_) roll_call_.reset();
  const Duration waited = now - (since_ ? *since_ : since_.emplace(now));
  const Duration timeout = call_->timeout != Duration(0) ? call_->timeout : group.members.timeout();
  if (waited < (warned_ ? timeout : warning_time(timeout))) return;
  if (!roll_call_) {
    std::vector<int> asked;
    for (int rank = 0; rank < group.size; ++rank) {
      const bool matters =
          line_ != nullptr || call_->signature.root == rank || call_->signature.root == kAnySource;
      if (matters && rank != group.rank) asked.push_back(rank);
    }
    const Duration patience = std::clamp<Duration>(timeout / 4, 8 * kTick, kClosingGrace);
    roll_call_ = {group.ask(asked, line_ != nullptr ? line_->key : 0), now + patience, {}};
    for (const int rank : asked) roll_call_->answers[rank];
  }
  bool complete = true;
  for (auto& [rank, answer] : roll_call_->answers) {
    if (!answer) answer = group.take(rank, {0, MatchKey::kAnswer, roll_call_->number});
    complete &= answer.has_value();
  }
  if (!complete && now < roll_call_->deadline) return;
  const std::string who = cat(where(), ": rank ", group.global(group.rank));
  const std::string text = story(*roll_call_);
  roll_call_.reset();
  if (waited >= timeout)
    throw group.fail({ErrorKind::kTimeout, cat(who, " timed out after ", seconds(timeout), text)});
  warned_ = true;
  warn(cat(who, " has spent ", seconds(warning_time(timeout)), text));
}

std::string MultiHostCall::story(const RollCall& roll_call) const {
  constexpr std::size_t kMaxAccounts = 3;
  std::vector<int> absent;
  std::string accounts;
  std::map<int, std::vector<int>> silent;  // By host.
  for (const auto& [rank, answer] : roll_call.answers) {
    const bool joined = answer && answer->bytes() > 0;
    if (joined && line_ != nullptr && answer->head<std::uint64_t>() >= line_->calls.load())
      continue;
    if (!answer && group.fate_of(rank)) continue;
    absent.push_back(rank);
    if (!answer && !group.is_local(rank)) {
      silent[group.topology.host_of(rank)].push_back(rank);
    } else if (absent.size() <= kMaxAccounts) {
      accounts += ' ';
      accounts += joined ? std::string(answer->text_after<std::uint64_t>())
                  : answer
                      ? cat("Rank ", group.global(rank), " has not joined the group.")
                      : describe_process(*group.members[group.topology.local_rank_of(rank)].process,
                                         group.global(rank));
    }
  }
  for (const auto& [host, ranks] : silent) {
    accounts += ranks.size() < group.topology.members(host).size()
                    ? cat(" There is no answer from ", rank_list(group.global(ranks)), " on ",
                          group.name_of_host(host), ", which may be stopped.")
                    : cat(" There is no answer from ", group.name_of_host(host), " to ",
                          group.name_of_host(group.host),
                          ": the link is cut, or that host is down or stopped.");
  }
  if (absent.empty()) return cat(" in ", describe_call(), ", which all ranks have started.");
  return cat(" in ", describe_call(), " waiting for ", awaited_ == kAnySource ? "any of " : "",
             rank_list(group.global(absent)), ".", accounts);
}

Error MultiHostCall::give_up(const Error& cause) {
  const std::string who = cat("rank ", group.global(group.rank), " gave up: ");
  return group.fail(
      {cause.kind(),
       cat(where(), ": ", cause.kind() == ErrorKind::kDeadlock ? "" : who, cause.what())});
}

}  // namespace stretto::detail
