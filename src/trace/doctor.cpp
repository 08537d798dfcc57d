#include "trace/doctor.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/text.h"
#include "trace/faults.h"

namespace stretto::detail::trace {
namespace {

constexpr std::size_t kMaxOfAKind = 8;
constexpr std::size_t kMaxRanksDescribed = 3;

class Doctor {
 public:
  explicit Doctor(const Trace& trace) : trace_(trace), faults_(faults_in(trace)) {}

  std::vector<Finding> examine() && {
    for (const Finding& mismatch : faults_.mismatches) add(mismatch);
    report_deaths();
    report_cycle();
    report_stuck_calls();
    report_errors();
    if (findings_.empty()) {
      if (const auto straggler = find_straggler(trace_)) add(*straggler);
    }
    return std::move(findings_);
  }

 private:
  void add(Finding finding) {
    if (++count_by_kind_[finding.kind] <= kMaxOfAKind) findings_.push_back(std::move(finding));
  }

  std::string call_of(RankCall participant) const {
    const std::string& label = participant.rank->details_of(*participant.entry).label;
    return cat(trace_.where(*participant.entry), ": ", trace_.describe(*participant.entry),
               label.empty() ? "" : " for " + quote(label));
  }

  static RankCall last_of(const RankTrace& rank, Time before = kMaxTime) {
    const auto is_early = [&](const Entry& entry) { return entry.issued <= before; };
    const auto last = std::find_if(rank.calls.rbegin(), rank.calls.rend(), is_early);
    return {&rank, last != rank.calls.rend() ? &*last : nullptr};
  }

  std::string last_call(const RankTrace& rank, Time before = kMaxTime) const {
    const RankCall last = last_of(rank, before);
    if (last.entry == nullptr) return "had made no call";
    const bool open = last.entry->state == State::kQueued || last.entry->state == State::kStarted;
    return cat(open ? "is in " : "last called ", call_of(last));
  }

  // When one rank dies, a launcher kills the others too. So a dead rank that was waiting for
  // another rank is a victim, and is not reported.
  void report_deaths() {
    std::set<int> victims;
    for (const StuckCall& stuck : faults_.stuck_calls) {
      const bool explained = !stuck.absent.empty() || !stuck.unknown.empty();
      for (const RankCall& participant : stuck.waiting) {
        if (explained || participant.entry->state == State::kFailed)
          victims.insert(participant.rank->rank);
      }
    }
    std::vector<int> killed;
    for (const auto& [number, rank] : trace_.ranks) {
      if (victims.contains(number) || !rank.first_error.empty() || !faults_.mismatches.empty())
        continue;
      if (rank.exit_state == ExitState::kKilled) killed.push_back(number);
      if (rank.exit_state != ExitState::kError) continue;
      add({"death",
           {number},
           cat("Rank ", number, " exited with an error. It ", last_call(rank), ".",
               sites_of(std::array{last_of(rank)}))});
    }
    if (killed.empty()) return;
    add({"death", killed,
         cat(capitalised(rank_list(killed)), killed.size() > 1 ? " were" : " was",
             " killed or crashed, unless this is a copy of a running job's record. Rank ",
             killed[0], " ", last_call(trace_.ranks.at(killed[0])), ".",
             sites_of(std::array{last_of(trace_.ranks.at(killed[0]))}))});
  }

  struct Edge {
    RankCall from;
    int to;
  };

  // The wait-for graph. A rank has an edge to each rank that is absent from the call it is blocked
  // in. If the trace shows no such call, all of the rank's stuck calls count.
  std::multimap<int, Edge> waits() const {
    std::multimap<int, Edge> edges;
    for (const bool blocked : {true, false}) {
      const auto known = edges;
      for (const StuckCall& stuck : faults_.stuck_calls) {
        for (const RankCall& participant : stuck.waiting) {
          if ((participant.entry->waited != 0) != blocked || known.contains(participant.rank->rank))
            continue;
          for (const int rank : stuck.absent)
            edges.insert({participant.rank->rank, {participant, rank}});
        }
      }
    }
    return edges;
  }

  void report_cycle() {
    const auto edges = waits();
    const auto end_of = [](const Entry& entry) {
      return entry.finished != 0 ? entry.finished : kMaxTime;
    };
    std::set<int> cleared;
    for (const auto& [start, first] : edges) {
      if (!cleared.insert(start).second) continue;
      // A breadth-first search from `start` finds the shortest cycle through that rank.
      std::map<int, Edge> reached_by;
      for (std::deque<int> queue = {start}; !queue.empty(); queue.pop_front()) {
        for (auto [edge, end] = edges.equal_range(queue.front()); edge != end; ++edge) {
          // Waits at different times make no cycle.
          const Entry& own = *edge->second.from.entry;
          if (own.issued > end_of(*first.from.entry) || first.from.entry->issued > end_of(own))
            continue;
          if (reached_by.try_emplace(edge->second.to, edge->second).second)
            queue.push_back(edge->second.to);
        }
      }
      if (!reached_by.contains(start)) continue;
      // Follows the edges backwards, so each rank and its words go in front of the rest.
      Finding cycle = {"cycle", {}, {}};
      std::vector<RankCall> calls;
      do {
        const Edge& edge = reached_by.at(cycle.ranks.empty() ? start : cycle.ranks[0]);
        calls.push_back(edge.from);
        cycle.ranks.insert(cycle.ranks.begin(), edge.from.rank->rank);
        cycle.text = cat("rank ", cycle.ranks[0], " waits for rank ", edge.to, " in ",
                         call_of(edge.from), cycle.text.empty() ? "." : "; ", cycle.text);
      } while (cycle.ranks[0] != start);
      cycle.text = "The ranks wait for each other in a cycle: " + cycle.text + sites_of(calls);
      in_cycle_.insert(cycle.ranks.begin(), cycle.ranks.end());
      add(std::move(cycle));
      return;
    }
  }

  std::string describe_rank(int number, Time before) const {
    const RankTrace& rank = trace_.ranks.at(number);
    std::string text = cat(" Rank ", number);
    if (!rank.host.empty()) text += cat(" (on ", rank.host, ")");
    if (rank.exit_state == ExitState::kRunning) {
      text += " still runs, and";
    } else if (trace_.format == Format::kRecord && rank.exit_state == ExitState::kClean &&
               before == kMaxTime) {
      text += " has exited, and";
    }
    return cat(text, " ", last_call(rank, before), ".");
  }

  std::string describe_non_members(std::uint32_t channel) const {
    std::vector<int> ranks;
    for (const auto& [number, rank] : trace_.ranks) {
      if (trace_.group_of(channel).group_rank_of(number) < 0) ranks.push_back(number);
    }
    if (ranks.empty()) return ", but all that have files arrived.";
    return cat(". If it has any of ", rank_list(ranks), ", that one never arrived.");
  }

  void report_stuck_calls() {
    for (const auto& [waiting, absent, unknown] : faults_.stuck_calls) {
      const Entry& entry = *waiting[0].entry;
      // A call is left out if a death, a mismatch or a cycle already explains it.
      if (absent.empty() && unknown.empty() &&
          (count_by_kind_.contains("death") || !faults_.mismatches.empty()))
        continue;
      if (in_cycle_.contains(waiting[0].rank->rank) && waiting.size() == 1) continue;
      if (!faults_.mismatches.empty() && entry.state == State::kFailed) continue;
      std::vector<int> present;
      present.reserve(waiting.size());
      for (const RankCall& participant : waiting) present.push_back(participant.rank->rank);
      std::string text =
          cat(capitalised(rank_list(present)),
              entry.waited == 0 && trace_.format == Format::kRecord ? " started " : " waited in ",
              call_of(waiting[0]));
      if (waiting[0].rank->exit_state == ExitState::kRunning && entry.finished == 0) {
        text +=
            cat(", for ", seconds(Duration(waiting[0].rank->read_at - entry.issued)), " so far");
      }
      if (!absent.empty()) {
        text += cat(
            ", but ", rank_list(absent),
            entry.state == State::kFailed ? " never arrived before it failed." : " never arrived.");
      } else if (!unknown.empty()) {
        text += cat(". All others arrived, so the suspect is ", rank_list(unknown),
                    ", of which the trace does not tell.");
      } else if (trace_.group_of(entry.channel).guessed) {
        text += ". The trace does not list the group's ranks" + describe_non_members(entry.channel);
      } else {
        const bool partly_known =
            (entry.flags & (Entry::kNoRoot | Entry::kNoReduction | Entry::kNoSplits)) != 0;
        text += cat(". All its ranks arrived, so ",
                    partly_known
                        ? "they disagree on a root, reduction or split, which this trace lacks, or "
                        : "",
                    "a rank is stopped or the network is at fault.");
      }
      std::vector<RankCall> described = waiting;
      if (in_cycle_.empty()) {
        for (std::size_t i = 0; i < std::min(absent.size(), kMaxRanksDescribed); ++i) {
          const Time before = entry.finished != 0 ? entry.finished : kMaxTime;
          text += describe_rank(absent[i], before);
          described.push_back(last_of(trace_.ranks.at(absent[i]), before));
        }
      }
      add({"absence", absent.empty() ? unknown : absent, text + sites_of(described)});
    }
  }

  void report_errors() {
    std::map<std::string, std::vector<int>> errors;
    for (const auto& [number, rank] : trace_.ranks) {
      if (!rank.first_error.empty()) errors[rank.first_error].push_back(number);
    }
    for (const auto& [error, ranks] : errors)
      add({"error", {}, cat("The first error on ", rank_list(ranks), " was: ", error)});
  }

  const Trace& trace_;
  Faults faults_;
  std::set<int> in_cycle_;
  std::map<std::string, std::size_t> count_by_kind_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> diagnose(const Trace& trace) { return Doctor(trace).examine(); }

}  // namespace stretto::detail::trace
