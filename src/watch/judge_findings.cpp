// How the judge turns unfinished calls into reports of deadlocks, and of lost and absent ranks.
#include <algorithm>
#include <thread>
#include <utility>

#include "group/absence.h"
#include "watch/judge.h"

namespace stretto::detail::watch {
namespace {

// A cycle must have stood for this long. Calls in different orders may also be merely slow.
constexpr Duration kDeadlockTime = std::chrono::milliseconds(2500);
// A rank may do its part and end at once, while the call goes on for a moment on the others.
constexpr Duration kLossTime = std::chrono::seconds(1);

Cycle first_cycle_in(const WaitGraph& graph) {
  const WaitGraph stuck = only_stuck(graph);
  for (const auto& [rank, calls] : stuck) {
    if (Cycle cycle = cycle_through(stuck, rank); !cycle.empty()) return cycle;
  }
  return {};
}

SitesByRank sites_of(const std::vector<const OpenCall*>& calls) {
  SitesByRank sites;
  for (const OpenCall* call : calls) sites[call->rank] = call->site;
  return sites;
}

}  // namespace

Cycle Judge::report_deadlock(const Standstill& standstill) {
  Cycle cycle = first_cycle_in(standstill.waits(kDeadlockTime, ThreadState::kBlocked));
  const auto has_captures = [&](NodeId rank) {
    const auto& channels = progress_.at(static_cast<int>(rank)).channels;
    return std::ranges::any_of(channels, [](const auto& each) { return each.second.captured > 0; });
  };
  const bool is_certain = !cycle.empty() && std::ranges::none_of(cycle.nodes, has_captures);
  if (cycle.empty()) cycle = first_cycle_in(standstill.waits(kDeadlockTime, ThreadState::kUnclear));
  if (cycle.empty()) return cycle;
  const char* const start =
      is_certain ? "deadlock: " : "deadlock, unless another thread makes the awaited call: ";
  // The subject has only the sites, so that a healthy job which comes to the same doubtful place in
  // every step gets one report.
  const std::string subject = start + describe_sites(cycle.sites);
  tell(active_ranks(), {subject,
                        start + cycle.text + status_.explain(cycle.sites),
                        is_certain,
                        ErrorKind::kDeadlock,
                        {cycle.nodes.begin(), cycle.nodes.end()}});
  return cycle;
}

Awaiting Judge::awaiting_in(const OpenCall& call) {
  return {.where = call.view.where(*call.channel),
          .call = call.view.describe(),
          .status = &status_,
          .ranks = group_.in_group(call.absent)};
}

// The ranks that are gone, and without which the call cannot finish.
std::vector<int> Judge::lost_ranks_needed_by(const OpenCall& call) const {
  std::vector<int> lost;
  const bool stands_still =
      call.view.age >= kLossTime && progress_.at(call.rank).since_last_end >= kLossTime;
  for (const auto& [rank, since] : gone_since_) {
    if (std::ranges::count(call.channel->ranks, rank) == 0) continue;
    const PeerState state = state_of(rank);
    const bool is_absent = std::ranges::count(call.absent, rank) > 0;
    const auto known = progress_.find(rank);
    // Of a rank that has not said goodbye, the last calls may be unknown.
    const bool has_said_goodbye = known != progress_.end() && known->second.is_leaving;
    const bool has_vanished = ended_badly(state) && !has_said_goodbye &&
                              Clock::now() - since >= kLossTime &&
                              (is_absent || call.view.state != CallState::kUnobserved);
    const bool is_refused = call.view.state == CallState::kRefused;
    if ((call.has_failed() && (!is_refused || call.channel->is_pair() || ended_badly(state))) ||
        (stands_still && (has_vanished || (has_said_goodbye && is_absent)))) {
      lost.push_back(rank);
    }
  }
  return lost;
}

Report Judge::loss_report(std::string subject, const Awaiting& awaiting,
                          const std::vector<int>& lost, SitesByRank sites) const {
  PeerStates states;
  for (const int rank : lost) states[in_group_.at(rank)] = state_of(rank);
  return {.subject = std::move(subject),
          .text = cat(awaiting.where, awaiting.where.empty() ? "" : ": ",
                      describe_loss(group_, awaiting, states, {}, std::move(sites))),
          .kind = ErrorKind::kRankLost,
          .at_fault = lost};
}

bool Judge::report_loss(const Calls& calls) {
  for (const OpenCall* call : calls) {
    const std::vector<int> lost = lost_ranks_needed_by(*call);
    if (lost.empty()) continue;
    const bool is_trusted = trust_in(call->view.channel, *call->channel, progress_) == Trust::kFull;
    // All losses share one subject, since the later ones follow from the first.
    Report report = loss_report("loss", awaiting_in(*call), lost, sites_of(calls));
    report.is_fatal = is_trusted || call->has_failed();
    tell(active_ranks(), report);
    return true;
  }
  return false;
}

// Reports the deaths that no unfinished call has shown. If calls cannot be observed, one that the
// dead rank had issued may still be waiting for it.
void Judge::report_deaths() {
  if (reported_.contains("loss") || reported_.contains("death")) return;
  std::vector<int> dead;
  for (const auto& [rank, since] : gone_since_) {
    const bool has_said_goodbye = progress_.contains(rank) && progress_.at(rank).is_leaving;
    if (!has_said_goodbye && ended_badly(state_of(rank)) && Clock::now() - since >= 2 * kLossTime)
      dead.push_back(rank);
  }
  if (dead.empty()) return;
  SitesByRank sites;
  for (const auto& [rank, list] : lists_) {
    for (const CallView& call : list.calls) {
      const auto channel = channels_.find(call.channel);
      const auto is_dead = [&](int member) { return std::ranges::count(dead, member) > 0; };
      if (call.state == CallState::kUnobserved && channel != channels_.end() &&
          std::ranges::any_of(channel->second.ranks, is_dead))
        sites[rank] = list.site_of(call);
    }
  }
  Report report = loss_report("death", {.status = &status_}, dead, sites);
  report.is_fatal = !sites.empty();
  tell(active_ranks(), report);
}

// Returns whether it has made a report, which takes a while.
bool Judge::report_absence_if_due(const Calls& calls) {
  const OpenCall& call =
      **std::ranges::max_element(calls, {}, [](auto* each) { return each->view.age; });
  const Duration timeout =
      call.view.timeout != Duration(0) ? call.view.timeout : call.channel->timeout;
  const bool has_timed_out = call.view.age >= timeout;
  if (call.view.age < warning_time(timeout) || (call.has_failed() && !has_timed_out)) return false;
  Awaiting awaiting = awaiting_in(call);
  const bool is_observed = call.view.state != CallState::kUnobserved;
  const auto is_silent = [&](int rank) {
    return !lists_.contains(rank) && !gone_since_.contains(rank);
  };
  std::vector<int> awaited = call.absent;
  if (awaited.empty() && is_observed) {
    std::ranges::copy_if(call.channel->ranks, std::back_inserter(awaited), is_silent);
    awaiting.ranks = group_.in_group(awaited);
  }
  // The counts of a rank that does not answer may be old, so they prove nothing.
  const auto has_answered = [&](int rank) { return lists_.contains(rank); };
  const bool is_proven = is_observed || std::ranges::any_of(awaited, has_answered);
  // When a late rank comes at last, the calls behind the first are old, but have only just got
  // their turn.
  const Duration time_as_first = Clock::now() - first_calls_.at(call.view.channel).since;
  const bool is_moving =
      !call.has_failed() &&
      time_as_first < (call.absent.empty() ? warning_time(timeout)
                                           : std::min(kLossTime, warning_time(timeout) / 4));
  const std::string subject =
      cat(has_timed_out ? "timeout " : "absence ", call.view.channel, " ", call.view.number);
  if (!is_proven || is_moving || reported_.contains(subject)) return false;

  AbsenceInquiry inquiry(group_, awaiting, timeout);
  std::optional<Absence> absence;
  while (!(absence = inquiry.poll())) std::this_thread::sleep_for(kTick / 5);
  absence->present = sites_of(calls);
  const std::string text =
      cat(awaiting.where, ": rank ", call.rank, has_timed_out ? " timed out after " : " has spent ",
          describe_absence(group_, awaiting, *absence,
                           has_timed_out ? timeout : warning_time(timeout)));
  std::vector<int> waiting;
  for (const OpenCall* each : calls) waiting.push_back(each->rank);
  // A timeout is fatal only if the call has failed, or if a rank is absent and the limit is
  // certain. The backend judges a call that is merely slow, and the program may have raised the
  // group's timeout since the watcher learnt it.
  const bool knows_timeout =
      call.view.timeout != Duration(0) ||
      (call.channel->is_stream_ordered && call.view.state == CallState::kRunning);
  const bool is_fatal = has_timed_out &&
                        (call.has_failed() || (knows_timeout && !call.absent.empty())) &&
                        trust_in(call.view.channel, *call.channel, progress_) == Trust::kFull;
  tell(is_fatal ? active_ranks() : waiting,
       {subject, text, is_fatal, ErrorKind::kTimeout, awaited});
  return true;
}

// Of each channel only the first unfinished call is of interest. The calls whose absent ranks wait
// for nobody come first, because the others follow from them.
void Judge::report_unfinished_calls(const Standstill& standstill) {
  std::map<ChannelKey, Calls> first_calls;
  for (const auto& [rank, calls] : standstill.open_calls()) {
    for (const OpenCall& call : calls) {
      if (!call.matters() || comparison_.has_mismatch(call.view.channel)) continue;
      if (call.view.state == CallState::kRefused) {
        report_loss({&call});
        continue;
      }
      Calls& first = first_calls[call.view.channel];
      if (!first.empty() && call.view.number < first[0]->view.number) first.clear();
      if (first.empty() || call.view.number == first[0]->view.number) first.push_back(&call);
    }
  }
  std::vector<Calls> in_order;
  std::erase_if(first_calls_,
                [&](const auto& entry) { return !first_calls.contains(entry.first); });
  for (auto& [key, calls] : first_calls) {
    const FirstCall now = {calls[0]->view.number, !calls[0]->absent.empty(), Clock::now()};
    FirstCall& known = first_calls_[key];
    if (known.number != now.number || known.has_absent_ranks != now.has_absent_ranks) known = now;
    if (!report_loss(calls)) in_order.push_back(std::move(calls));
  }
  const auto waits_for_nobody = [&](int rank) {
    const auto calls = standstill.open_calls().find(rank);
    return calls == standstill.open_calls().end() ||
           std::ranges::none_of(calls->second, &OpenCall::matters);
  };
  const auto is_a_cause = [&](const Calls& calls) {
    return std::ranges::any_of(calls[0]->absent, waits_for_nobody);
  };
  if (std::ranges::any_of(in_order, is_a_cause)) {
    std::erase_if(in_order, [&](const Calls& calls) {
      return !is_a_cause(calls) && !calls[0]->has_failed();
    });
  }
  for (const Calls& calls : in_order) {
    if (report_absence_if_due(calls)) return;
  }
}

}  // namespace stretto::detail::watch
