#include "trace/faults.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "call/partings.h"
#include "trace/disagreement.h"

namespace stretto::detail::trace {
namespace {

// In a job that still runs, a call must have stood this long to count as stuck.
constexpr Time kMinStuckNanoseconds = 1'000'000'000;

// A group that has failed refuses a call within this time, without waiting for any rank.
constexpr Time kMaxRefusalNanoseconds = 1'000'000;

bool is_stuck(const Trace& trace, RankCall participant) {
  const Entry& entry = *participant.entry;
  if (entry.state == State::kFailed)
    return entry.started != 0 || entry.finished - entry.issued > kMaxRefusalNanoseconds;
  // In a record, the end of a call may be in the part of the file that is missing.
  if (!entry.is_open() || (participant.rank->truncated && trace.format == Format::kRecord))
    return false;
  return participant.rank->exit_state != ExitState::kRunning ||
         participant.rank->read_at - entry.issued > kMinStuckNanoseconds;
}

// A dump does not say when a call failed. But if a rank issued it later than the timeout after the
// first rank did, this returns the time of that timeout, and otherwise kMaxTime.
Time missed_deadline(std::span<const RankCall> participants) {
  Time deadline = kMaxTime;
  Time last_issue = 0;
  for (const auto& [rank, entry] : participants) {
    // A call that has surely finished has not timed out, whatever the hosts' clocks say.
    if (entry == nullptr || (entry->state == State::kDone && !entry->has(Entry::kNoEnd))) continue;
    last_issue = std::max(last_issue, entry->issued);
    const auto timeout = rank->timeouts.find(entry->channel);
    if (timeout != rank->timeouts.end())
      deadline = std::min(deadline, to_time(__int128_t{entry->issued} + timeout->second));
  }
  return last_issue > deadline ? deadline : kMaxTime;
}

// Whether the other ranks' calls have to decide if this call has finished. Gloo marks a call that
// has timed out just like one that has finished, and marks a finished one a moment late. The
// watcher cannot see every call's end. The exception is a rank's last call, if it is marked as
// unfinished and peers can finish it without that rank.
bool is_end_unsure(RankCall participant) {
  const Entry& entry = *participant.entry;
  if (!entry.has(Entry::kNoEnd) || entry.state == State::kFailed) return false;
  return !entry.is_open() || needs_all_ranks(entry.op()) ||
         &entry != &participant.rank->calls.back();
}

class FaultFinder {
 public:
  explicit FaultFinder(const Trace& trace) : trace_(trace) {
    for (const auto& [number, rank] : trace.ranks) {
      for (const Entry& entry : rank.calls) {
        any_lists_finished_ |= !rank.only_unfinished && entry.state == State::kDone;
        if (is_transfer(entry.op())) continue;
        std::uint64_t& last = last_listed_[{number, entry.channel}];
        last = std::max(last, entry.number);
      }
    }
  }

  Faults find() && {
    for_each_collective(trace_, [&](std::uint32_t channel, std::span<const RankCall> participants) {
      if (channel != channel_.index) channel_ = state_of(channel, participants);
      check_collective(participants);
      return true;
    });
    for (const SendRecvPair& send_recv : pair_sends_and_recvs(trace_)) check_send_recv(send_recv);
    drop_transfers_held_by_their_batch();
    set_outdated_ranks_aside();
    std::ranges::stable_sort(faults_.mismatches, {},
                             [](const CallMismatch& each) { return each.calls[0].entry->issued; });
    std::ranges::stable_sort(faults_.stuck_calls, {},
                             [](const StuckCall& each) { return each.entry().issued; });
    std::ranges::stable_sort(faults_.partings, {},
                             [](const Parting& each) { return each.entry->issued; });
    return std::move(faults_);
  }

 private:
  // How far a participant has got on the channel.
  struct Extent {
    std::uint64_t last_listed = 0;
    const Counters* counters = nullptr;
  };

  struct ChannelState {
    std::uint32_t index = UINT32_MAX;
    std::vector<Extent> extents = {};
    std::vector<int> without_file = {};
    PartingFilter partings = {};
    bool has_mismatch = false;
  };

  ChannelState state_of(std::uint32_t channel, std::span<const RankCall> participants) {
    ChannelState state = {.index = channel,
                          .without_file = trace_.missing_from(trace_.group_of(channel))};
    for (const RankCall& participant : participants) {
      const auto counters = participant.rank->counters.find(channel);
      state.extents.push_back(
          {last_listed_[{participant.rank->rank, channel}],
           counters != participant.rank->counters.end() ? &counters->second : nullptr});
    }
    return state;
  }

  void check_collective(std::span<const RankCall> participants) {
    // The calls that follow a mismatch show only its effects.
    if (!channel_.has_mismatch) compare_calls(participants);
    if (!channel_.has_mismatch) compare_sites(participants);
    StuckCall stuck = classify_participants(participants);
    if (stuck.waiting.empty()) return;
    stuck.follows_mismatch = channel_.has_mismatch;
    std::ranges::copy(channel_.without_file, std::back_inserter(stuck.unknown));
    faults_.stuck_calls.push_back(std::move(stuck));
  }

  void compare_calls(std::span<const RankCall> participants) {
    const std::string text = disagreement_among(trace_, participants);
    if (text.empty()) return;
    channel_.has_mismatch = true;
    CallMismatch mismatch = {{},
                             {},
                             cat("The ranks first disagree in ",
                                 trace_.where(any_entry(participants)), ": ", text, ".")};
    std::ranges::copy_if(participants, std::back_inserter(mismatch.calls), [](RankCall each) {
      return each.entry != nullptr && !each.entry->has(Entry::kNoOp);
    });
    mismatch.rarest = rarest_versions(mismatch.calls);
    faults_.mismatches.push_back(std::move(mismatch));
  }

  std::vector<std::vector<int>> rarest_versions(std::span<const RankCall> calls) const {
    const bool may_be_uneven = std::ranges::any_of(calls, [](RankCall each) {
      const CallDetails& details = each.rank->details_of(*each.entry);
      return each.entry->op() == Op::kAllToAll || !details.in_splits.empty() ||
             !details.out_splits.empty();
    });
    std::map<std::string, std::vector<int>> versions;
    for (const auto& [rank, entry] : calls) {
      Entry compared = *entry;
      if (may_be_uneven) compared.in = compared.out = 0;
      versions[trace_.describe(compared)].push_back(rank->rank);
    }
    if (versions.size() == 1 && may_be_uneven) return {ranks_with_odd_splits(trace_, calls)};
    std::size_t fewest = calls.size();
    for (const auto& [call, ranks] : versions) fewest = std::min(fewest, ranks.size());
    std::vector<std::vector<int>> rarest;
    for (auto& [call, ranks] : versions) {
      if (ranks.size() == fewest) rarest.push_back(std::move(ranks));
    }
    return rarest;
  }

  void compare_sites(std::span<const RankCall> participants) {
    std::uint64_t common = 0;
    std::uint32_t lines = 0;
    bool have_parted = false;
    for (const auto& [rank, entry] : participants) {
      if (entry == nullptr || entry->site == 0) continue;
      const std::uint64_t own = trace_.sites[entry->site].lines;
      have_parted |= common != 0 && own != common;
      common = own;
      lines += line_term(rank->rank, static_cast<std::uint16_t>(own));
    }
    const Entry& any = any_entry(participants);
    if (!have_parted || !channel_.partings.is_new_parting(any.number, lines)) return;
    const SitesByRank sites = sites_of(trace_, participants);
    faults_.partings.push_back(
        {&any, group_by_site(sites)[0].ranks, describe_parting(trace_.where(any), sites)});
  }

  // Chooses the list of `stuck` that a rank belongs in, if its file does not have the call.
  std::vector<int>& list_for(StuckCall& stuck, const RankTrace& rank, Extent extent,
                             const Entry& call) const {
    if (extent.counters != nullptr && call.number <= extent.counters->issued)
      return call.number <= extent.counters->finished ? stuck.finished : stuck.unlisted;
    // The rank lists a later call, so it has normally finished this one. But if other dumps list
    // finished calls and this one lists none, unfinished calls have filled its ring buffer, and
    // this call may have been overwritten unfinished.
    if (call.number < extent.last_listed)
      return rank.only_unfinished && any_lists_finished_ ? stuck.unlisted : stuck.finished;
    const bool is_overwritten = rank.wrapped && extent.last_listed == 0 &&
                                extent.counters == nullptr &&
                                (rank.calls.empty() || rank.calls[0].issued > call.issued);
    // A log shows only the calls that have timed out.
    const bool is_unlogged = trace_.format == Format::kLog &&
                             (extent.counters == nullptr || call.number == Entry::kUnknownNumber);
    return rank.truncated || is_overwritten || is_unlogged ? stuck.unknown : stuck.absent;
  }

  StuckCall classify_participants(std::span<const RankCall> participants) {
    const Entry& any = any_entry(participants);
    const Time deadline = missed_deadline(participants);
    Time first_failure = deadline;
    bool any_started = false;
    bool are_all_done = true;
    for (const auto& [rank, entry] : participants) {
      if (entry == nullptr) continue;
      any_started |= entry->started != 0;
      are_all_done &= entry->state == State::kDone;
      if (entry->state == State::kFailed) first_failure = std::min(first_failure, entry->finished);
    }
    const auto lacks_it = [](RankCall participant) { return participant.entry == nullptr; };
    // On Gloo, a rank's last call may have failed because a rank without a dump had died.
    const bool may_lack_member =
        trace_.format == Format::kFlightRecorder && any.has(Entry::kNoEnd) &&
        (!channel_.without_file.empty() ||
         (trace_.group_of(any.channel).guessed && std::ssize(trace_.ranks) < trace_.world_size));
    if (are_all_done && !may_lack_member && deadline == kMaxTime &&
        std::ranges::none_of(participants, lacks_it))
      return {};

    StuckCall stuck = {.deadline = deadline};
    std::vector<RankCall> unsure;
    for (std::size_t i = 0; i < participants.size(); ++i) {
      const auto& [rank, entry] = participants[i];
      if (entry == nullptr) {
        list_for(stuck, *rank, channel_.extents[i], any).push_back(rank->rank);
      } else if (entry->issued > first_failure ||
                 (entry->state == State::kFailed && any_started && entry->started == 0)) {
        // The call had failed before this rank issued or started it.
        stuck.absent.push_back(rank->rank);
      } else if (is_end_unsure(participants[i])) {
        unsure.push_back(participants[i]);
      } else if (is_stuck(trace_, participants[i])) {
        stuck.waiting.push_back(participants[i]);
      } else if (entry->state == State::kDone) {
        stuck.finished.push_back(rank->rank);
      }
    }
    const bool has_ended_somewhere =
        stuck.absent.empty() &&
        std::ranges::any_of(unsure, [](RankCall each) { return !each.entry->is_open(); });
    for (const RankCall& participant : unsure) {
      if (has_ended_somewhere &&
          !(may_lack_member && participant.entry == &participant.rank->calls.back())) {
        stuck.finished.push_back(participant.rank->rank);
      } else {
        stuck.waiting.push_back(participant);
      }
    }
    const bool proves_arrival = are_all_done && unsure.empty() && deadline == kMaxTime &&
                                needs_all_ranks(any.op()) && !any.has(Entry::kNoOp);
    if (trace_.format == Format::kFlightRecorder && proves_arrival && !channel_.has_mismatch)
      faults_.outdated.insert(stuck.absent.begin(), stuck.absent.end());
    return stuck;
  }

  void check_send_recv(const SendRecvPair& send_recv) {
    const auto& [send, receive] = send_recv;
    // Without the finished transfers, a pair is only a guess, and its sizes prove nothing.
    const std::string text = disagreement_in(trace_, send_recv);
    const bool is_mismatch =
        !text.empty() && (trace_.format == Format::kRecord ||
                          !(receive.rank->wrapped || receive.rank->only_unfinished));
    if (is_mismatch) {
      faults_.mismatches.push_back({{receive, send},
                                    {{send.rank->rank}, {receive.rank->rank}},
                                    cat("A receive does not fit its send in ",
                                        trace_.where(*receive.entry), ": ", text, ".")});
    }
    StuckCall stuck = {.follows_mismatch = is_mismatch};
    for (const RankCall& own : {receive, send}) {
      // A receive may be posted long before it is needed, so it is stuck only once it is waited
      // for.
      if (own.entry != nullptr && is_stuck(trace_, own) &&
          (own.entry->waited != 0 || trace_.format != Format::kRecord))
        stuck.waiting.push_back(own);
    }
    if (stuck.waiting.empty()) return;
    std::ranges::stable_sort(stuck.waiting, {}, [](RankCall each) { return each.entry->issued; });
    const RankCall other = stuck.waiting[0].entry == send.entry ? receive : send;
    if (other.entry == nullptr || other.entry->issued > stuck.until()) {
      stuck.waiting.resize(1);
      add_peers(stuck);
    } else if (other.entry->state == State::kDone) {
      stuck.finished.push_back(other.rank->rank);
    } else if (stuck.waiting.size() == 1) {
      stuck.unlisted.push_back(other.rank->rank);
    }
    faults_.stuck_calls.push_back(std::move(stuck));
  }

  void add_peers(StuckCall& stuck) {
    const Entry& entry = stuck.entry();
    if (entry.has(Entry::kNoRoot)) {
      stuck.unknown = idle_members_of(entry.channel);
      return;
    }
    std::span<const int> peers = trace_.group_of(entry.channel).ranks;
    if (entry.signature.root != kAnySource) peers = peers.subspan(entry.signature.root, 1);
    for (const int peer : peers) {
      if (peers.size() > 1 && peer == stuck.waiting[0].rank->rank) continue;
      const auto rank = trace_.ranks.find(peer);
      const bool is_known = rank != trace_.ranks.end() && !rank->second.truncated;
      if (is_known) {
        stuck.absent.push_back(peer);
      } else {
        stuck.unknown.push_back(peer);
      }
    }
  }

  // For a transfer whose peer the trace does not name: the members that could be holding it up,
  // which are those with no file or with no unfinished call.
  const std::vector<int>& idle_members_of(std::uint32_t channel) {
    const auto [idle, is_new] = idle_members_.try_emplace(channel);
    if (!is_new) return idle->second;
    for (const int member : trace_.group_of(channel).ranks) {
      const auto rank = trace_.ranks.find(member);
      if (rank == trace_.ranks.end() || std::ranges::none_of(rank->second.calls, &Entry::is_open))
        idle->second.push_back(member);
    }
    return idle->second;
  }

  // A batch ends as a whole. So a transfer whose peer is done is not stuck by itself while another
  // of its batch still waits.
  void drop_transfers_held_by_their_batch() {
    const auto batch_of = [](RankCall each) {
      return std::tuple(each.rank, each.entry->channel, each.entry->number);
    };
    std::set<std::tuple<const RankTrace*, std::uint32_t, std::uint64_t>> waiting_batches;
    for (const StuckCall& stuck : faults_.stuck_calls) {
      if (!is_transfer(stuck.entry().op()) || !stuck.finished.empty()) continue;
      for (const RankCall& each : stuck.waiting) waiting_batches.insert(batch_of(each));
    }
    std::erase_if(faults_.stuck_calls, [&](const StuckCall& stuck) {
      return is_transfer(stuck.entry().op()) && !stuck.finished.empty() &&
             waiting_batches.contains(batch_of(stuck.waiting[0]));
    });
  }

  void set_outdated_ranks_aside() {
    const auto is_outdated = [&](int rank) { return faults_.outdated.contains(rank); };
    for (StuckCall& stuck : faults_.stuck_calls) {
      std::ranges::copy_if(stuck.absent, std::back_inserter(stuck.unknown), is_outdated);
      std::erase_if(stuck.absent, is_outdated);
      for (const RankCall& each : stuck.waiting) {
        if (is_outdated(each.rank->rank)) stuck.unknown.push_back(each.rank->rank);
      }
      std::erase_if(stuck.waiting, [&](RankCall each) { return is_outdated(each.rank->rank); });
    }
    std::erase_if(faults_.stuck_calls,
                  [](const StuckCall& stuck) { return stuck.waiting.empty(); });
  }

  const Trace& trace_;
  std::map<std::pair<int, std::uint32_t>, std::uint64_t> last_listed_;  // By rank and channel.
  std::map<std::uint32_t, std::vector<int>> idle_members_;              // By channel.
  bool any_lists_finished_ = false;
  ChannelState channel_;
  Faults faults_;
};

}  // namespace

SitesByRank sites_of(const Trace& trace, std::span<const RankCall> calls) {
  // Hosts may keep the program in different folders, so one text stands for all sites on a line.
  std::map<std::pair<std::uint64_t, std::string_view>, const SiteText*> texts;
  SitesByRank sites;
  for (const auto& [rank, entry] : calls) {
    if (entry == nullptr || entry->site == 0) continue;
    const TracedSite& site = trace.sites[entry->site];
    sites[rank->rank] =
        *texts.try_emplace({site.lines, site.text.thread.view()}, &site.text).first->second;
  }
  return sites;
}

Faults faults_in(const Trace& trace) { return FaultFinder(trace).find(); }

}  // namespace stretto::detail::trace
