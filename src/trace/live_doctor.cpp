#include "trace/live_doctor.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "base/wire.h"

namespace stretto::detail::trace {
namespace {

// The process that is asked waits at most two seconds for its peers, so this leaves a margin.
constexpr Duration kJobAnswerLimit = std::chrono::seconds(5);
// A shorter wait is normal in any job, and is not reported.
constexpr Duration kMinLiveWait = std::chrono::seconds(1);
constexpr std::size_t kMaxWaitsShown = 8;

// Asks the process that owns this arena for a report on its job. Throws kSystem with the reason if
// it gives none.
JobReport ask_for_job(const std::string& arena) {
  Descriptor file(open(arena.c_str(), O_RDWR | O_CLOEXEC));
  if (!file) throw_system_error("open " + arena, errno);
  const Process process(std::make_shared<Mapping>(std::move(file)));
  const auto refusal = [](const auto&... parts) {
    return Error(ErrorKind::kSystem, cat(parts...));
  };
  if (process.header().protocol != hash_of(kProtocol)) {
    throw refusal("the job runs another release of Stretto; use the doctor of that release");
  }
  const std::string name = cat("process ", process.header().pid);
  if (process.exit_state() != ExitState::kRunning) throw refusal(name, " has ended");
  if (process.stopped()) throw refusal(name, " is stopped; ask a rank that runs");
  if (!is_served_here(process.header().address())) {
    throw refusal(name, " is in another network namespace; run the doctor in its container");
  }
  const PendingAnswer pending = ask_process(process.header().address(), question_on(Topic::kJob));
  for (Stopwatch waited; waited.elapsed() < kJobAnswerLimit; std::this_thread::sleep_for(kTick)) {
    const std::optional<std::string> answer = pending();
    if (!answer) continue;
    if (!answer->empty()) return wire::decode<JobReport>(*answer);
    throw refusal(name, " is in no group that has been set up, or runs as another user");
  }
  throw refusal(name, " has not answered in ", seconds(kJobAnswerLimit));
}

class LiveDoctor {
 public:
  explicit LiveDoctor(JobReport job) : job_(std::move(job)) {
    for (const auto& [rank, each] : job_) {
      if (!each.report) continue;
      for (const ProcessReport::Wait& wait : each.report->waits) {
        if (wait.duration >= kMinLiveWait) waits_.emplace(wait.call.rank, wait);
      }
    }
  }

  LiveDiagnosis examine() && {
    report_failures();
    report_deaths();
    report_cycles();
    report_absences();
    describe_places();
    std::set<std::string> hosts;
    for (const auto& [rank, each] : job_) hosts.insert(each.host);
    result_.ranks = static_cast<int>(job_.size());
    result_.hosts = static_cast<int>(hosts.size());
    return std::move(result_);
  }

 private:
  // Describes where the ranks called from different lines, as the first of these ranks that has
  // seen that remembers it.
  std::string partings_of(const SitesByRank& sites) const {
    for (const auto& [rank, site] : sites) {
      const auto each = job_.find(rank);
      if (each == job_.end()) continue;
      const std::optional<ProcessReport>& report = each->second.report;
      if (report && !report->partings.empty()) return describe_partings(report->partings);
    }
    return "";
  }

  void report_failures() {
    std::map<std::string, std::vector<int>> failures;
    for (const auto& [rank, each] : job_) {
      if (each.report && !each.report->first_failure.empty()) {
        failures[each.report->first_failure].push_back(rank);
      }
    }
    for (const auto& [text, ranks] : failures) {
      result_.findings.push_back(
          {"error", {}, cat("The first error on ", rank_list(ranks), " was: ", text)});
    }
  }

  void report_deaths() {
    for (const ExitState state : {ExitState::kKilled, ExitState::kError}) {
      std::vector<int> ranks;
      std::string exception;
      for (const auto& [rank, each] : job_) {
        if (each.exit_state != state) continue;
        ranks.push_back(rank);
        if (exception.empty()) exception = describe_exception(rank, each.exception);
      }
      if (ranks.empty()) continue;
      const char* const verb =
          state == ExitState::kKilled ? " died (killed or crashed)." : " exited with an error.";
      result_.findings.push_back(
          {"death", ranks, cat(capitalised(rank_list(ranks)), verb, exception)});
    }
  }

  void report_cycles() {
    std::set<std::string> seen;
    for (const auto& [rank, each] : job_) {
      if (!each.report) continue;
      const Cycle& cycle = each.report->suspected_cycle;
      if (cycle.empty() || seen.size() == kMaxWaitsShown || !seen.insert(cycle.text).second)
        continue;
      Finding finding = {"cycle",
                         {},
                         cat("The ranks are in a deadlock, unless another thread makes the awaited "
                             "call: ",
                             cycle.text, describe_sites(cycle.sites), partings_of(cycle.sites))};
      for (const auto& [member, site] : cycle.sites) finding.ranks.push_back(member);
      result_.findings.push_back(std::move(finding));
      has_cycle_ = true;
    }
  }

  // A line for each distinct call, and the sites of all.
  std::string describe_waits() const {
    std::map<std::string, std::vector<int>> ranks_by_call;
    SitesByRank sites;
    for (const auto& [rank, wait] : waits_) {
      if (sites.emplace(rank, wait.call.site).second) ranks_by_call[wait.call.text].push_back(rank);
    }
    std::string text;
    for (std::size_t shown = 0; const auto& [call, ranks] : ranks_by_call) {
      if (shown++ == kMaxWaitsShown) {
        text +=
            cat("\n  other ranks wait in ", ranks_by_call.size() - kMaxWaitsShown, " more calls");
        break;
      }
      text += cat("\n  ", rank_list(ranks), ranks.size() == 1 ? " waits in " : " wait in ", call);
    }
    return text + describe_sites(sites) + partings_of(sites);
  }

  // For how long the rank has been waiting, even if that is too short to report.
  Duration time_waited_by(int rank) const {
    const auto each = job_.find(rank);
    if (each == job_.end()) return {};
    const std::optional<ProcessReport>& report = each->second.report;
    return report && !report->waits.empty() ? report->waits.front().duration : Duration();
  }

  // The suspects are the awaited ranks that have no long wait of their own. A rank is not blamed
  // for the time in which it has waited too. Otherwise, in a chain of receives, a rank that began
  // to wait a moment after the others would be a suspect until its wait reached kMinLiveWait.
  void report_absences() {
    std::set<int> absent;
    Duration longest{};
    for (const auto& [rank, wait] : waits_) {
      longest = std::max(longest, wait.duration);
      for (const int awaited : wait.call.awaited_ranks) {
        const Duration delay = wait.duration - time_waited_by(awaited);
        if (!waits_.contains(awaited) && delay >= kMinLiveWait) absent.insert(awaited);
      }
    }
    const std::string time = seconds(std::chrono::floor<std::chrono::seconds>(longest));
    if (absent.empty() && !waits_.empty() && !has_cycle_) {
      result_.notes.push_back(cat("Ranks have waited for each other for ", time,
                                  ", but their data may be on its way.", describe_waits()));
    }
    if (absent.empty()) return;
    const std::vector<int> ranks(absent.begin(), absent.end());
    result_.findings.push_back(
        {"absence", ranks,
         cat(capitalised(rank_list(ranks)), ranks.size() == 1 ? " has" : " have",
             " kept other ranks waiting for ", time, ".", describe_waits())});
  }

  static std::string describe_place(const RankReport& rank) {
    if (rank.exit_state == ExitState::kKilled) return " died (killed or crashed)";
    if (rank.exit_state == ExitState::kError) return " exited with an error";
    if (rank.exit_state != ExitState::kRunning) return " exited";
    if (rank.is_stopped) return " stopped, by a signal or a debugger";
    if (!rank.report) return " no answer: stopped, or cut off";
    if (rank.report->stacks.empty()) return " running, with no Python stack";
    const std::string raised = rank.exception.empty() ? "" : " raised " + rank.exception;
    return raised + rank.report->stacks;
  }

  void describe_places() {
    std::map<int, std::string> places;
    for (const auto& [rank, each] : job_) places[rank] = describe_place(each);
    for (auto& [ranks, text] : group_stacks(places)) {
      std::vector<int> pids;
      for (const int rank : ranks) {
        if (const auto& report = job_.at(rank).report) pids.push_back(report->pid);
      }
      std::string who = rank_list(ranks);
      if (ranks.size() == 1) {
        who += cat(" (", pids.empty() ? "" : cat("pid ", pids[0], " "), "on ",
                   clean_text(job_.at(ranks[0]).host), ")");
      }
      result_.places.push_back({std::move(ranks), std::move(pids), cat(who, ":", text)});
    }
  }

  JobReport job_;
  std::multimap<int, ProcessReport::Wait> waits_;  // By the rank that waits.
  bool has_cycle_ = false;
  LiveDiagnosis result_;
};

}  // namespace

LiveDiagnosis diagnose_report(JobReport job) { return LiveDoctor(std::move(job)).examine(); }

LiveDiagnosis diagnose_running_job(const std::vector<std::string>& arenas) {
  std::string first_refusal;
  for (const std::string& arena : arenas) {
    try {
      return diagnose_report(ask_for_job(arena));
    } catch (const Error& error) {
      if (first_refusal.empty()) first_refusal = error.what();
    }
  }
  throw Error(ErrorKind::kSystem, first_refusal);
}

}  // namespace stretto::detail::trace
