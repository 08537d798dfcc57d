// The judge's rounds of questions.
#include "watch/judge.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/stopwatch.h"
#include "sched/runtime.h"

namespace stretto::detail::watch {
namespace {

// Calls that are younger than this are not worth a closer look.
constexpr Duration kLongWait = std::chrono::seconds(1);
// While calls are still being issued, the closer looks take 2% of the judge's time at most.
constexpr int kRestPerExamination = 50;
constexpr int kRestPerExaminationAtStandstill = 4;

}  // namespace

Judge::Judge(Communicator& world)
    : group_(world.state()),
      own_rank_(group_.global(group_.rank())),
      status_(world.runtime().status()),
      inquirer_(status_, world.job(), world.id()),
      comparison_(inquirer_, status_, group_.loose_dtypes()) {
  for (int rank = 0; rank < group_.size(); ++rank) in_group_[group_.global(rank)] = rank;
  // The other ranks may finish the set-up a moment later than this one.
  for (Stopwatch waited; waited.elapsed() < kClosingGrace; std::this_thread::sleep_for(kTick / 5)) {
    const std::vector<int> active = active_ranks();
    if (inquirer_.ask<bool>(active, Question::kPing).size() == active.size()) break;
  }
}

Judge::~Judge() { status_.set_watched_waits({}, {}); }

std::vector<int> Judge::active_ranks() const {
  std::vector<int> ranks;
  for (const auto& [rank, in_group] : in_group_) {
    if (rank == own_rank_ || group_.state_of(in_group) == PeerState::kActive) ranks.push_back(rank);
  }
  return ranks;
}

bool Judge::is_urgent() const {
  return is_any_leaving_ || std::ssize(active_ranks()) + std::ssize(gone_since_) < group_.size();
}

void Judge::take_over(ProgressByRank departed) {
  for (auto& [rank, progress] : departed) progress_[rank] = std::move(progress);
}

void Judge::hand_over() {
  std::vector<int> others = active_ranks();
  std::erase(others, own_rank_);
  ProgressByRank departed = progress_;
  std::erase_if(departed, [](const auto& entry) { return !entry.second.is_leaving; });
  std::erase_if(others, [&](int rank) { return departed.contains(rank); });
  if (!others.empty()) inquirer_.ask<bool>({others[0]}, Question::kHandOver, departed);
}

void Judge::tell(const std::vector<int>& ranks, const Report& report) {
  if (!reported_.insert(report.subject).second) return;
  undelivered_.emplace_back(ranks, report);
  deliver_reports();
}

// A rank that does not answer gets its reports when it does again.
void Judge::deliver_reports() {
  for (auto& [ranks, report] : undelivered_) {
    const auto answers = inquirer_.ask<bool>(ranks, Question::kReport, report);
    std::erase_if(ranks,
                  [&](int rank) { return answers.contains(rank) || gone_since_.contains(rank); });
  }
  std::erase_if(undelivered_, [](const auto& entry) { return entry.first.empty(); });
}

void Judge::learn_channels(const ProgressByRank& answers) {
  std::set<ChannelKey> in_use;
  std::set<int> sources;
  std::vector<ChannelKey> unknown;
  for (const auto& [rank, progress] : answers) {
    for (const auto& [key, counts] : progress.channels) {
      if (counts.issued == 0 && !progress.has_failed_call) continue;
      if (!in_use.insert(key).second || channels_.contains(key)) continue;
      unknown.push_back(key);
      sources.insert(rank);
    }
  }
  std::erase_if(channels_, [&](const auto& entry) { return !in_use.contains(entry.first); });
  // A question has a limited size, so any others are left for the next round.
  constexpr std::size_t kMaxKeys = 4096;
  unknown.resize(std::min(unknown.size(), kMaxKeys));
  if (unknown.empty()) return;
  for (auto& [rank, described] :
       inquirer_.ask<Channels>({sources.begin(), sources.end()}, Question::kChannels, unknown)) {
    channels_.merge(described);
  }
}

void Judge::run_round() {
  const std::vector<int> active = active_ranks();
  for (const int rank : group_.global_ranks()) {
    if (!std::ranges::binary_search(active, rank)) gone_since_.try_emplace(rank, Clock::now());
  }
  const ProgressByRank answers = inquirer_.ask<RankProgress>(active, Question::kProgress);
  bool has_changed = false;
  is_any_leaving_ = false;
  for (const auto& [rank, progress] : answers) {
    has_changed |= progress_[rank].version != progress.version;
    is_any_leaving_ |= progress.is_leaving;
    progress_[rank] = progress;
  }
  deliver_reports();
  learn_channels(answers);
  for (const Report& report : comparison_.compare(channels_, answers, active)) tell(active, report);
  for (const Report& report : comparison_.compare_with_departed(channels_, progress_, active))
    tell(active, report);

  const auto has_old_or_failed_call = [](const auto& entry) {
    return entry.second.oldest_open >= kLongWait || entry.second.has_failed_call;
  };
  if (std::ranges::none_of(answers, has_old_or_failed_call)) {
    status_.set_watched_waits({}, {});
    first_calls_.clear();
  } else if (is_examination_due(answers, has_changed)) {
    const Duration cpu_before = time_on(CLOCK_THREAD_CPUTIME_ID);
    examine(answers);
    examination_cost_ = time_on(CLOCK_THREAD_CPUTIME_ID) - cpu_before;
    last_examination_ = Clock::now();
  }
  report_deaths();
}

bool Judge::is_examination_due(const ProgressByRank& answers, bool has_changed) const {
  const auto has_failed_call = [](const auto& entry) { return entry.second.has_failed_call; };
  if (is_any_leaving_ && std::ranges::any_of(answers, has_failed_call)) return true;
  const int rest = has_changed ? kRestPerExamination : kRestPerExaminationAtStandstill;
  return Clock::now() - last_examination_ >= rest * examination_cost_;
}

// Only the lists that have changed are fetched again. The calls in the others have grown older.
void Judge::update_lists(const ProgressByRank& answers) {
  std::vector<int> changed;
  std::erase_if(lists_, [&](const auto& entry) {
    const auto answer = answers.find(entry.first);
    return answer == answers.end() || answer->second.version != entry.second.progress.version;
  });
  for (const auto& [rank, progress] : answers) {
    if (!lists_.contains(rank)) changed.push_back(rank);
  }
  auto fetched = inquirer_.ask<CallList>(changed, Question::kOpenCalls);
  const auto now = Clock::now();
  const Duration elapsed = now - std::exchange(lists_time_, now);
  for (auto& [rank, list] : lists_) {
    for (CallView& call : list.calls) call.age += elapsed;
  }
  lists_.merge(fetched);
}

void Judge::examine(const ProgressByRank& answers) {
  update_lists(answers);
  const Standstill standstill(channels_, progress_, lists_);
  const WaitGraph waits = standstill.waits(kLongWait, ThreadState::kRunning);
  std::vector<int> suspects;
  for (const auto& [rank, calls] : only_stuck(waits)) suspects.push_back(static_cast<int>(rank));
  inquirer_.ask<bool>(suspects, Question::kExamineThreads);

  std::vector<ProcessReport::Wait> for_doctor;
  for (const auto& [rank, calls] : waits) {
    const Duration age = standstill.open_calls().at(static_cast<int>(rank))[0].view.age;
    for (const BlockedCall& call : calls) for_doctor.push_back({call, age});
  }
  status_.set_watched_waits(std::move(for_doctor),
                            suspects.empty() ? Cycle() : report_deadlock(standstill));
  report_unfinished_calls(standstill);
}

}  // namespace stretto::detail::watch
