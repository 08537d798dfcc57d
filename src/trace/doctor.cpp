#include "trace/doctor.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/text.h"
#include "trace/findings.h"
#include "trace/json_out.h"

namespace stretto::detail::trace {
namespace {

using Outcome = Diagnosis::Outcome;

// Builds the sentences of the verdict. Each suspect keeps the first reason that is added for it.
class Reasons {
 public:
  // `of_one` completes a sentence about one rank, and `of_several` a sentence about several.
  void add(std::vector<int> ranks, std::string_view of_one, std::string_view of_several) {
    std::erase_if(ranks, [&](int rank) { return !suspects_.insert(rank).second; });
    if (ranks.empty()) return;
    const std::string_view predicate = ranks.size() == 1 ? of_one : of_several;
    with_pronoun_ = text_.empty() ? cat(ranks.size() == 1 ? " It " : " They ", predicate, ".") : "";
    text_ += cat(" ", capitalised(short_rank_list(ranks)), " ", predicate, ".");
  }

  std::vector<int> suspects() const { return {suspects_.begin(), suspects_.end()}; }

  std::string text() const {
    if (suspects_.empty()) return "";
    return cat(suspects_.size() == 1 ? "The suspect is " : "The suspects are ",
               short_rank_list(suspects()), ".", with_pronoun_.empty() ? text_ : with_pronoun_);
  }

 private:
  std::set<int> suspects_;
  std::string text_;
  std::string with_pronoun_;  // It replaces the text if all suspects have one reason.
};

template <class Causes, class RanksOf>
std::vector<int> all_ranks(const Causes& causes, RanksOf ranks_of) {
  std::vector<int> ranks;
  for (const auto& cause : causes)
    std::ranges::copy(std::invoke(ranks_of, cause), std::back_inserter(ranks));
  return ranks;
}

// The reasons that rest on what the trace shows, and not on what it lacks.
Reasons shown_reasons(const Causes& causes) {
  Reasons reasons;
  reasons.add(all_ranks(causes.mismatched, std::identity()), "made a different call than its peers",
              "made calls that disagree with their peers'");
  reasons.add(causes.deaths.raised, "exited with an error", "exited with errors");
  reasons.add(causes.deaths.killed, "was killed or crashed", "were killed or crashed");
  reasons.add(all_ranks(causes.stalled, &Causes::AtCall::ranks),
              "is stuck in a call that no other rank holds up, as when a GPU fails",
              "are stuck in calls that no other rank holds up, as when a GPU fails");
  reasons.add(all_ranks(causes.absent, &Causes::AtCall::ranks),
              "did not make a call that others wait in, and waits for nobody",
              "did not make calls that others wait in, and wait for nobody");
  reasons.add(all_ranks(causes.cycles, &Causes::Cycle::suspects),
              "issued its calls in another order than its peers, which is a deadlock",
              "are in a deadlock");
  return reasons;
}

// A sentence for each piece of evidence that is missing.
std::string describe_gaps(const Trace& trace, const Faults& faults,
                          const std::vector<int>& suspects) {
  constexpr std::size_t kMaxGapsShown = 3;
  std::string text;
  std::vector<int> missing = trace.missing_ranks();
  std::erase_if(missing, [&](int rank) { return std::ranges::binary_search(suspects, rank); });
  if (!missing.empty()) text += " " + trace.describe_missing(missing);
  std::vector<int> truncated;
  for (const auto& [number, rank] : trace.ranks) {
    if (rank.truncated) truncated.push_back(number);
  }
  if (!truncated.empty())
    text += cat(" The end of the file is missing for ", short_rank_list(truncated), ".");
  if (!faults.outdated.empty() && !faults.stuck_calls.empty()) {
    text += cat(" The dumps are from different moments: ",
                short_rank_list({faults.outdated.begin(), faults.outdated.end()}),
                " went on after dumping.");
  }
  if (!trace.knows_groups)
    text += " The trace does not record groups, so the ranks' calls cannot be compared.";
  for (std::size_t i = 0; i < std::min(trace.gaps.size(), kMaxGapsShown); ++i)
    text += " " + trace.gaps[i];
  if (trace.gaps.size() > kMaxGapsShown)
    text += cat(" The notes name ", trace.gaps.size() - kMaxGapsShown, " more such files.");
  return text;
}

void judge(const Trace& trace, const Faults& faults, const Causes& causes, Diagnosis& diagnosis) {
  Reasons reasons = shown_reasons(causes);
  const std::size_t with_evidence = reasons.suspects().size();
  std::vector<int> unknown = all_ranks(causes.unknown, &Causes::AtCall::ranks);
  std::ranges::copy(causes.without_dump, std::back_inserter(unknown));
  // The rank that causes a hang logs no timeout, so silence counts as evidence, unless most ranks
  // are silent.
  const bool is_logged_absence = trace.format == Format::kLog && !unknown.empty() &&
                                 trace.gaps.empty() &&
                                 2 * unknown.size() <= static_cast<std::size_t>(trace.world_size);
  if (trace.format == Format::kLog)
    reasons.add(unknown, "logged no timeout, while others waited for it",
                "logged no timeout, while others waited for them");
  std::vector<int> without_file;
  std::ranges::copy_if(unknown, std::back_inserter(without_file),
                       [&](int rank) { return !trace.ranks.contains(rank); });
  const char* const lacks =
      trace.format == Format::kFlightRecorder ? "left no dump" : "left no file";
  reasons.add(without_file, lacks, lacks);
  reasons.add(unknown, "has a file that does not tell whether it made a stuck call",
              "have files that do not tell whether they made a stuck call");

  diagnosis.suspects = reasons.suspects();
  const std::string gaps = describe_gaps(trace, faults, diagnosis.suspects);
  const auto is_error = [](const Finding& finding) { return finding.kind == "error"; };
  if (with_evidence > 0 || is_logged_absence) {
    diagnosis.outcome = Outcome::kFault;
    diagnosis.verdict = reasons.text() + gaps;
  } else if (!diagnosis.suspects.empty()) {
    diagnosis.outcome = Outcome::kInconclusive;
    diagnosis.verdict = cat("The evidence is inconclusive. ", reasons.text(), gaps);
  } else if (!causes.unexplained.empty()) {
    diagnosis.outcome = Outcome::kInconclusive;
    diagnosis.verdict =
        "The evidence is inconclusive. Calls are stuck, but no rank stands out as their cause." +
        gaps;
  } else if (std::ranges::any_of(diagnosis.findings, is_error)) {
    diagnosis.outcome = Outcome::kFault;
    diagnosis.verdict = "Stretto raised an error, and the trace shows no other fault." + gaps;
  } else if (const auto straggler = find_straggler(trace)) {
    diagnosis.outcome = Outcome::kFault;
    diagnosis.suspects = straggler->ranks;
    diagnosis.findings.push_back(*straggler);
    diagnosis.verdict = cat("The suspect is ", rank_list(straggler->ranks),
                            ". It is slow, and the others keep waiting for it.", gaps);
  } else if (!gaps.empty()) {
    diagnosis.outcome = Outcome::kInconclusive;
    diagnosis.verdict = "The evidence is inconclusive, though what is there shows no fault." + gaps;
  } else {
    diagnosis.verdict =
        "Nothing is wrong in what it shows: no mismatch, stuck call, dead rank or straggler.";
  }
}

}  // namespace

Diagnosis diagnose(const Trace& trace) {
  const Faults faults = faults_in(trace);
  const StuckCallGraph graph(trace, faults.stuck_calls);
  const Causes causes = find_causes(trace, faults, graph);
  Diagnosis diagnosis;
  diagnosis.findings = findings_for(trace, faults, causes);
  judge(trace, faults, causes, diagnosis);
  if (diagnosis.findings.empty()) return diagnosis;
  for (const auto& [rank, parts] : graph.parts()) {
    if (!std::ranges::binary_search(diagnosis.suspects, rank)) diagnosis.waiting.push_back(rank);
  }
  if (!diagnosis.suspects.empty() && !diagnosis.waiting.empty()) {
    diagnosis.verdict += cat("\n", capitalised(short_rank_list(diagnosis.waiting)),
                             diagnosis.waiting.size() == 1 ? " merely waits." : " merely wait.");
  }
  diagnosis.waits = summarise_waits(trace, faults.stuck_calls, graph, diagnosis.suspects);
  return diagnosis;
}

std::string diagnosis_json(const Diagnosis& diagnosis) {
  constexpr std::array kOutcomes = {"healthy", "fault", "inconclusive"};
  JsonOut out;
  const auto findings = [&] {
    for (const auto& [kind, ranks, text] : diagnosis.findings)
      out.object("kind", kind, "ranks", ranks, "text", text);
  };
  const auto waits = [&] {
    for (const WaitingRanks& node : diagnosis.waits) {
      out.object("ranks", short_rank_list(node.ranks), "call", node.call, "site", node.site,
                 "suspect", node.are_suspects, "distance", node.distance, "awaits", node.awaits);
    }
  };
  out.object(
      "outcome", kOutcomes.at(static_cast<std::size_t>(diagnosis.outcome)), "verdict",
      diagnosis.verdict, "suspects", diagnosis.suspects, "waiting", diagnosis.waiting, "findings",
      [&] { out.array(findings); }, "waits", [&] { out.array(waits); });
  return out.text();
}

}  // namespace stretto::detail::trace
