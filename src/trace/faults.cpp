#include "trace/faults.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "trace/disagreement.h"

namespace stretto::detail::trace {
namespace {

// In a job that still runs, a call must have stood this long to count as stuck.
constexpr Time kMinStuckNanoseconds = 1'000'000'000;

// A group that has failed refuses a call within this time, without waiting for any rank.
constexpr Time kMaxRefusalNanoseconds = 1'000'000;

class FaultFinder {
 public:
  explicit FaultFinder(const Trace& trace) : trace_(trace) {}

  Faults find() && {
    for_each_collective(
        trace_, [&](std::uint32_t, auto participants) { return check_collective(participants); });
    for (const SendRecvPair& send_recv : pair_sends_and_recvs(trace_)) check_send_recv(send_recv);
    std::ranges::stable_sort(mismatches_, {}, &std::pair<Time, Finding>::first);
    std::ranges::stable_sort(stuck_calls_, {}, &StuckCall::since);
    Faults faults = {{}, std::move(stuck_calls_)};
    for (auto& [time, finding] : mismatches_) faults.mismatches.push_back(std::move(finding));
    return faults;
  }

 private:
  static bool is_stuck(RankCall participant) {
    const Entry& entry = *participant.entry;
    if (entry.state == State::kDone ||
        (entry.state != State::kFailed && participant.rank->truncated))
      return false;
    if (entry.state == State::kFailed)
      return entry.started != 0 || entry.finished - entry.issued > kMaxRefusalNanoseconds;
    return participant.rank->exit_state != ExitState::kRunning ||
           participant.rank->read_at - entry.issued > kMinStuckNanoseconds;
  }

  // Returns false after a fault, because the channel's later calls then show only its effects.
  bool check_collective(std::span<const RankCall> participants) {
    const Entry& any = any_entry(participants);
    if (const std::string text = disagreement_among(trace_, participants); !text.empty()) {
      mismatches_.push_back({any.issued,
                             {"mismatch", minority(participants),
                              cat("The ranks first disagree in ", trace_.where(any), ": ", text,
                                  ".", sites_of(participants))}});
      return false;
    }
    StuckCall stuck;
    Time first_failure = kMaxTime;
    bool any_started = false;
    for (const RankCall& participant : participants) {
      if (participant.entry == nullptr) continue;
      reached_.insert({participant.rank->rank, any.channel});
      any_started |= participant.entry->started != 0;
      if (participant.entry->state == State::kFailed)
        first_failure = std::min(first_failure, participant.entry->finished);
    }
    for (const RankCall& participant : participants) {
      const Entry* entry = participant.entry;
      const int rank = participant.rank->rank;
      if (entry == nullptr) {
        const bool overwritten =
            participant.rank->wrapped && !reached_.contains({rank, any.channel}) &&
            (participant.rank->calls.empty() || participant.rank->calls[0].issued > any.issued);
        if (participant.rank->truncated || overwritten) {
          stuck.unknown.push_back(rank);
        } else {
          stuck.absent.push_back(rank);
        }
      } else if (entry->issued > first_failure ||
                 (any_started && entry->started == 0 && entry->state != State::kDone)) {
        // The rank issued the call only after it had failed, or has it queued behind another call.
        stuck.absent.push_back(rank);
      } else if (is_stuck(participant)) {
        stuck.waiting.push_back(participant);
      }
    }
    // Gloo marks a call as retired a moment after it has finished. So a call that one rank has
    // finished, and that the others have moved on from, is not stuck.
    const auto has_moved_on = [&](RankCall participant) {
      return participant.rank->calls.back().issued > participant.entry->issued;
    };
    const auto is_done = [](RankCall participant) {
      return participant.entry != nullptr && participant.entry->state == State::kDone;
    };
    if (trace_.format == Format::kFlightRecorder && stuck.absent.empty() &&
        std::ranges::any_of(participants, is_done) &&
        std::ranges::all_of(stuck.waiting, has_moved_on)) {
      return true;
    }
    // Gloo marks a call that has timed out just like one that has finished, and the watcher cannot
    // see every call's end. So if a rank is absent, those that have the call count as waiting.
    const bool may_not_have_ended =
        any.has(Entry::kNoEnd) || (trace_.format == Format::kFlightRecorder && any.finished == 0);
    if (stuck.waiting.empty() && !stuck.absent.empty() && may_not_have_ended) {
      std::ranges::copy_if(participants, std::back_inserter(stuck.waiting),
                           [](RankCall participant) { return participant.entry != nullptr; });
    }
    if (stuck.waiting.empty()) return true;
    std::ranges::copy(trace_.missing_from(trace_.group_of(any.channel)),
                      std::back_inserter(stuck.unknown));
    stuck_calls_.push_back(std::move(stuck));
    return false;
  }

  // The ranks whose version of the call is the rarest.
  std::vector<int> minority(std::span<const RankCall> participants) const {
    std::map<std::string, std::vector<int>> variants;
    for (const auto& [rank, entry] : participants) {
      if (entry != nullptr) variants[trace_.describe(*entry)].push_back(rank->rank);
    }
    std::size_t fewest = participants.size();
    for (const auto& [call, ranks] : variants) fewest = std::min(fewest, ranks.size());
    std::vector<int> suspects;
    for (const auto& [call, ranks] : variants) {
      if (ranks.size() == fewest) suspects.insert(suspects.end(), ranks.begin(), ranks.end());
    }
    std::ranges::sort(suspects);
    return suspects;
  }

  void check_send_recv(const SendRecvPair& send_recv) {
    const auto& [send, receive] = send_recv;
    if (const std::string text = disagreement_in(trace_, send_recv); !text.empty()) {
      mismatches_.push_back(
          {receive.entry->issued,
           {"mismatch",
            {send.rank->rank, receive.rank->rank},
            cat("A receive does not fit its send in ", trace_.where(*receive.entry), ": ", text,
                ".", sites_of(std::array{receive, send}))}});
      return;
    }
    for (const auto& [own, other] : {std::pair(send, receive), std::pair(receive, send)}) {
      // A receive may be posted long before it is needed, so it is stuck only once it is waited
      // for.
      if (own.entry == nullptr || !is_stuck(own) ||
          (own.entry->waited == 0 && trace_.format == Format::kRecord))
        continue;
      const bool too_late = other.entry != nullptr && own.entry->finished != 0 &&
                            other.entry->issued > own.entry->finished;
      if (other.entry != nullptr && !too_late) continue;
      StuckCall stuck = {.waiting = {own}};
      const std::vector<int>& members = trace_.group_of(own.entry->channel).ranks;
      const int peer = own.entry->has(Entry::kNoRoot) ? -1 : own.entry->signature.root;
      for (int group_rank = 0; group_rank < std::ssize(members); ++group_rank) {
        // Without a known peer, any other member of the group could have matched the call.
        const int member = members[group_rank];
        const bool could_match = peer >= 0 ? group_rank == peer : member != own.rank->rank;
        if (!could_match) continue;
        if (trace_.ranks.contains(member)) {
          stuck.absent.push_back(member);
        } else {
          stuck.unknown.push_back(member);
        }
      }
      stuck_calls_.push_back(std::move(stuck));
    }
  }

  const Trace& trace_;
  std::set<std::pair<int, std::uint32_t>> reached_;  // Ranks that have had a call on a channel.
  std::vector<std::pair<Time, Finding>> mismatches_;
  std::vector<StuckCall> stuck_calls_;
};

}  // namespace

std::string sites_of(std::span<const RankCall> calls) {
  std::map<std::string_view, std::vector<int>> ranks_by_site;
  for (const auto& [rank, entry] : calls) {
    if (entry != nullptr) ranks_by_site[rank->site_of(*entry)].push_back(rank->rank);
  }
  ranks_by_site.erase("");
  std::string text;
  for (const auto& [site, ranks] : ranks_by_site)
    text += cat("\n  ", rank_list(ranks), " called from ", site);
  return text;
}

Faults faults_in(const Trace& trace) { return FaultFinder(trace).find(); }

}  // namespace stretto::detail::trace
