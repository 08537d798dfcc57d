#include "trace/findings.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "base/numbers.h"
#include "base/text.h"
#include "trace/disagreement.h"

namespace stretto::detail::trace {
namespace {

constexpr std::size_t kMaxOfAKind = 8;
constexpr std::size_t kMaxRanksDescribed = 3;
constexpr std::size_t kMaxLinksOfACycle = 32;

std::vector<int> ranks_of(std::span<const RankCall> calls) {
  std::vector<int> ranks;
  for (const RankCall& call : calls) ranks.push_back(call.rank->rank);
  return ranks;
}

class FindingWriter {
 public:
  FindingWriter(const Trace& trace, const Faults& faults, const Causes& causes)
      : trace_(trace), faults_(faults), causes_(causes) {}

  std::vector<Finding> write() && {
    for (std::size_t i = 0; i < faults_.mismatches.size(); ++i) {
      const CallMismatch& mismatch = faults_.mismatches[i];
      add("mismatch", causes_.mismatched[i],
          [&] { return mismatch.text + lines_of(mismatch.calls, causes_.mismatched[i]); });
    }
    report_deaths();
    for (const Causes::Cycle& cycle : causes_.cycles)
      add("cycle", cycle.suspects, [&] { return describe_cycle(cycle); });
    report_absences();
    report_errors();
    return std::move(findings_);
  }

 private:
  // Beyond the limit, one last finding of the kind collects the rest.
  template <class Describe>
  void add(const std::string& kind, const std::vector<int>& ranks, Describe describe) {
    const std::size_t count = ++count_by_kind_[kind];
    if (count <= kMaxOfAKind) return findings_.push_back({kind, ranks, describe()});
    if (count == kMaxOfAKind + 1) findings_.push_back({kind, {}, {}});
    Finding& rest = findings_.back();
    rest.ranks.insert(rest.ranks.end(), ranks.begin(), ranks.end());
    rest.text = cat("Further findings of the kind ", quote(kind),
                    ", which are not shown: ", count - kMaxOfAKind, ".");
  }

  std::string call_of(RankCall participant) const {
    const std::string& label = participant.rank->details_of(*participant.entry).label;
    return cat(trace_.where(*participant.entry), ": ", trace_.describe(*participant.entry),
               label.empty() ? "" : " for " + quote(label));
  }

  // Describes the sites of the calls, and the earlier collectives at which their group, or these
  // suspects, called from different lines.
  std::string lines_of(std::span<const RankCall> calls, const std::vector<int>& suspects) const {
    const auto is_suspect = [&](int rank) { return std::ranges::count(suspects, rank) > 0; };
    std::vector<std::string> partings;
    for (const Parting& parting : faults_.partings) {
      const bool is_same_group =
          calls[0].entry != nullptr && calls[0].entry->channel == parting.entry->channel;
      // The lines of the stuck call itself are shown anyway.
      if (is_same_group && parting.entry->number >= calls[0].entry->number &&
          !is_transfer(calls[0].entry->op()))
        continue;
      if (is_same_group || std::ranges::all_of(parting.fewest, is_suspect))
        partings.push_back(parting.text);
    }
    return describe_sites(sites_of(trace_, calls)) + describe_partings(partings);
  }

  static RankCall last_of(const RankTrace& rank, Time before = kMaxTime) {
    const auto is_early = [&](const Entry& entry) { return entry.issued <= before; };
    const auto last = std::find_if(rank.calls.rbegin(), rank.calls.rend(), is_early);
    return {&rank, last != rank.calls.rend() ? &*last : nullptr};
  }

  std::string last_call(const RankTrace& rank, Time before = kMaxTime) const {
    const RankCall last = last_of(rank, before);
    if (last.entry != nullptr)
      return cat(
          last.entry->is_open() && !last.entry->has(Entry::kNoEnd) ? "is in " : "last called ",
          call_of(last));
    if (trace_.format == Format::kLog) return "has logged no timeout";
    return rank.only_unfinished || rank.wrapped ? "has no unfinished call" : "had made no call";
  }

  void report_deaths() {
    for (const int number : causes_.deaths.raised) {
      const RankTrace& rank = trace_.ranks.at(number);
      add("death", {number}, [&] {
        std::string text = cat("Rank ", number, " exited with an error. It ", last_call(rank), ".");
        if (!causes_.deaths.killed_by_launcher.empty())
          text += cat(" The launcher has probably killed ",
                      short_rank_list(causes_.deaths.killed_by_launcher), ".");
        return text + describe_sites(sites_of(trace_, std::array{last_of(rank)}));
      });
    }
    const std::vector<int>& killed = causes_.deaths.killed;
    if (killed.empty()) return;
    const RankTrace& first = trace_.ranks.at(killed[0]);
    add("death", killed, [&] {
      return cat(capitalised(short_rank_list(killed)), killed.size() > 1 ? " were" : " was",
                 " killed or crashed, unless this is a copy of a running job's record. Rank ",
                 killed[0], " ", last_call(first), ".",
                 describe_sites(sites_of(trace_, std::array{last_of(first)})));
    });
  }

  std::string describe_cycle(const Causes::Cycle& cycle) const {
    std::string text = "The ranks wait for each other in a cycle: ";
    const std::size_t size = cycle.calls.size();
    for (std::size_t i = 0; i < std::min(size, kMaxLinksOfACycle); ++i) {
      text += cat(i > 0 ? "; " : "", "rank ", cycle.calls[i].rank->rank, " waits for rank ",
                  cycle.calls[(i + 1) % size].rank->rank, " in ", call_of(cycle.calls[i]));
    }
    if (size > kMaxLinksOfACycle)
      text += cat("; and so on, through ", size - kMaxLinksOfACycle, " more ranks");
    text += '.';
    if (cycle.has_majority)
      text += cat(" Most ranks agree on the order, but not ", short_rank_list(cycle.suspects), ".");
    const auto may_not_block = [](RankCall call) {
      return is_transfer(call.entry->op()) && !call.rank->tells_waits;
    };
    if (std::ranges::any_of(cycle.calls, may_not_block))
      text +=
          " A dump does not show whether a send or receive blocks, so a rank that is in one may "
          "instead be stuck outside any call.";
    return text + lines_of(cycle.calls, cycle.suspects);
  }

  // "Ranks 0, 2 waited in group "dp", call 3: barrier()"
  std::string describe_wait(const StuckCall& call) const {
    const Entry& entry = call.entry();
    // Of a send and its receive, only one is described.
    const std::size_t count = is_transfer(entry.op()) ? 1 : call.waiting.size();
    const auto is_known = [](RankCall each) { return !each.entry->has(Entry::kNoOp); };
    const auto known = std::ranges::find_if(call.waiting, is_known);
    std::string text =
        cat(capitalised(short_rank_list(ranks_of(std::span(call.waiting).first(count)))),
            entry.waited == 0 && trace_.format == Format::kRecord ? " started " : " waited in ",
            call_of(known != call.waiting.end() ? *known : call.waiting[0]));
    if (call.waiting[0].rank->exit_state == ExitState::kRunning && entry.finished == 0)
      text +=
          cat(", for ", seconds(Duration(call.waiting[0].rank->read_at - entry.issued)), " so far");
    return text;
  }

  std::string describe_rank(const RankTrace& rank, Time before) const {
    std::string text = cat(" Rank ", rank.rank);
    if (!rank.host.empty()) text += cat(" (on ", rank.host, ")");
    if (rank.exit_state == ExitState::kRunning) {
      text += " still runs, and";
    } else if (trace_.format == Format::kRecord && rank.exit_state == ExitState::kClean &&
               before == kMaxTime) {
      text += " has exited, and";
    } else if (rank.exit_state == ExitState::kKilled) {
      text += " has been killed, and";
    }
    return cat(text, " ", last_call(rank, before), ".");
  }

  std::string describe_absent(const Causes::AtCall& cause) const {
    const StuckCall& call = *cause.call;
    std::string text = cat(
        describe_wait(call), ", but ", short_rank_list(cause.ranks),
        call.until() != kMaxTime ? " never arrived before the call failed." : " never arrived.");
    std::vector<RankCall> described = call.waiting;
    for (const int number :
         std::span(cause.ranks).first(std::min(cause.ranks.size(), kMaxRanksDescribed))) {
      text += describe_rank(trace_.ranks.at(number), call.until());
      described.push_back(last_of(trace_.ranks.at(number), call.until()));
    }
    return text + lines_of(described, cause.ranks);
  }

  std::string describe_stalled(const Causes::AtCall& cause) const {
    const StuckCall& call = *cause.call;
    const auto is_first = [&](RankCall each) { return each.rank->rank == cause.ranks[0]; };
    const std::string who = capitalised(short_rank_list(cause.ranks));
    const std::string what = call_of(*std::ranges::find_if(call.waiting, is_first));
    const std::string text =
        call.finished.empty()
            ? cat(who, " issued ", what,
                  ", but never started it, with no call ahead of it. Other ranks have started it.")
            : cat(who, " never saw the end of ", what, ", which ", short_rank_list(call.finished),
                  " finished.");
    return cat(text, " The cause is a failed or hung device, a lost link, or a stopped process.",
               call.entry().has(Entry::kNoRoot)
                   ? " Or the ranks differ in the root, which this trace lacks."
                   : "",
               lines_of(call.waiting, cause.ranks));
  }

  std::string describe_unknown(const Causes::AtCall& cause) const {
    const StuckCall& call = *cause.call;
    const bool have_others_arrived = call.absent.empty() &&
                                     call.unknown.size() <= cause.ranks.size() &&
                                     cause.ranks.size() <= call.waiting.size();
    const char* lack = trace_.ranks.contains(cause.ranks[0]) ? "whose place the trace does not tell"
                                                             : "which left no file";
    if (trace_.format == Format::kLog) lack = "which logged no timeout";
    std::string text = cat(describe_wait(call),
                           have_others_arrived ? ". All others arrived, so the "
                                               : ". Among those that it may need, the ",
                           cause.ranks.size() == 1 ? "suspect is " : "suspects are ",
                           short_rank_list(cause.ranks), ", ", lack, ".");
    for (const int rank :
         std::span(cause.ranks).first(std::min(cause.ranks.size(), kMaxRanksDescribed))) {
      const auto error = trace_.logged_errors.find(rank);
      if (error != trace_.logged_errors.end())
        text += cat("\n  rank ", rank, " logged ", error->second);
    }
    return text + lines_of(call.waiting, cause.ranks);
  }

  std::string describe_unexplained(const StuckCall& call) const {
    const Entry& entry = call.entry();
    const TracedGroup& group = trace_.group_of(entry.channel);
    std::string text = describe_wait(call);
    if (is_transfer(entry.op()) && call.waiting.size() == 2) {
      const bool sends = entry.op() == Op::kSend;
      const std::string misfit =
          disagreement_in(trace_, {call.waiting[sends ? 0 : 1], call.waiting[sends ? 1 : 0]});
      if (!misfit.empty()) text += cat(". It seems not to fit: ", misfit);
    }
    if (!call.finished.empty()) {
      text += cat(", which ", short_rank_list(call.finished),
                  " finished. Those may have made a different call, or the network is at fault.");
    } else if (is_transfer(entry.op()) && entry.has(Entry::kNoRoot)) {
      text += ". The trace does not tell its peer.";
    } else if (trace_.format == Format::kLog && std::ssize(group.ranks) == trace_.world_size) {
      text += cat(". All ranks that the log mentions arrived. If there is a rank above ",
                  trace_.world_size - 1,
                  ", that one never did. Otherwise they disagree on something that a log lacks, or "
                  "the network is at fault.");
    } else if (group.guessed) {
      std::vector<int> others = iota(std::max(trace_.world_size, trace_.ranks.rbegin()->first + 1));
      std::erase_if(others, [&](int rank) { return group.group_rank_of(rank) >= 0; });
      text += ". The trace does not list the group's ranks";
      text += others.empty() ? ", but all that it shows arrived."
                             : cat(". If it has any of ", short_rank_list(others),
                                   ", that one never arrived.");
    } else if (!call.unknown.empty()) {
      text += cat(". The trace does not tell whether ", short_rank_list(call.unknown), " arrived.");
    } else {
      const bool is_partly_known =
          (entry.flags & (Entry::kNoRoot | Entry::kNoReduction | Entry::kNoSplits)) != 0;
      text += cat(". All its ranks arrived, so ",
                  is_partly_known
                      ? "they disagree on a root, reduction or split, which this trace lacks, or "
                      : "",
                  "a rank is stopped or the network is at fault.");
    }
    return text + lines_of(call.waiting, {});
  }

  // Stalled, absent and unknown ranks, and unexplained calls, make one finding with a paragraph for
  // each.
  void report_absences() {
    Finding finding = {"absence", {}, {}};
    std::size_t paragraphs = 0;
    const auto append = [&](const std::vector<int>& ranks, const auto& describe) {
      finding.ranks.insert(finding.ranks.end(), ranks.begin(), ranks.end());
      if (++paragraphs <= kMaxOfAKind)
        finding.text += cat(paragraphs > 1 ? "\n\n" : "", describe());
    };
    for (const auto& cause : causes_.stalled)
      append(cause.ranks, [&] { return describe_stalled(cause); });
    for (const auto& cause : causes_.absent)
      append(cause.ranks, [&] { return describe_absent(cause); });
    for (const auto& cause : causes_.unknown)
      append(cause.ranks, [&] { return describe_unknown(cause); });
    if (const std::vector<int>& ranks = causes_.without_dump; !ranks.empty()) {
      append(ranks, [&] {
        return cat(capitalised(short_rank_list(ranks)),
                   " left no dump. A rank that has crashed, or is frozen, writes none.");
      });
    }
    for (const StuckCall* call : causes_.unexplained)
      append({}, [&] { return describe_unexplained(*call); });
    if (paragraphs > kMaxOfAKind)
      finding.text +=
          cat("\n\nFurther such calls, which are not shown: ", paragraphs - kMaxOfAKind, ".");
    std::ranges::sort(finding.ranks);
    if (paragraphs > 0) findings_.push_back(std::move(finding));
  }

  void report_errors() {
    std::map<std::string, std::vector<int>> errors;
    for (const auto& [number, rank] : trace_.ranks) {
      if (!rank.first_error.empty()) errors[rank.first_error].push_back(number);
    }
    for (const auto& error : errors)
      add("error", {}, [&] {
        return cat("The first error on ", short_rank_list(error.second),
                   " was: ", without_repeated_details(error.first));
      });
  }

  // The lines after an error's first give its sites, which an earlier finding often has shown.
  std::string without_repeated_details(const std::string& error) const {
    const std::size_t end_of_first_line = std::min(error.find('\n'), error.size());
    const std::string_view details = std::string_view(error).substr(end_of_first_line);
    const auto shows_details = [&](const Finding& finding) {
      return finding.kind != "error" && finding.text.find(details) != std::string::npos;
    };
    return std::ranges::any_of(findings_, shows_details) ? error.substr(0, end_of_first_line)
                                                         : error;
  }

  const Trace& trace_;
  const Faults& faults_;
  const Causes& causes_;
  std::map<std::string, std::size_t> count_by_kind_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> findings_for(const Trace& trace, const Faults& faults, const Causes& causes) {
  return FindingWriter(trace, faults, causes).write();
}

}  // namespace stretto::detail::trace
