#include "watch/comparison.h"

#include <algorithm>
#include <functional>
#include <set>
#include <thread>
#include <utility>

#include "call/check.h"
#include "call/site_wording.h"

namespace stretto::detail::watch {
namespace {

SitesByRank sites_in(const std::map<int, CallList>& calls) {
  SitesByRank sites;
  for (const auto& [rank, list] : calls) sites[rank] = list.site_of(list.calls[0]);
  return sites;
}

Report mismatch_report(ChannelKey channel, std::string text, std::vector<int> at_fault) {
  return {.subject = cat("mismatch ", channel),
          .text = std::move(text),
          .at_fault = std::move(at_fault)};
}

Report report_of_unknown_calls(const CallRange& range, const ChannelInfo& info, int rank,
                               int other) {
  return mismatch_report(
      range.channel,
      cat(info.label(), ": rank ", rank, " and rank ", other, " made different calls, up to call ",
          range.last, ", which are no longer known."),
      {rank, other});
}

Report report_of_unknown_splits(const CallRange& range, const ChannelInfo& info) {
  return mismatch_report(range.channel,
                         cat(info.label(), ": the sizes in an all_to_all disagree, up to call ",
                             range.last, ", and are no longer known."),
                         {});
}

// Whether each rank's calls pair with the others' in the order of issue.
bool is_paired_in_order(const ChannelInfo& info, const ProgressByRank& progress) {
  const auto receives_from_any = [&](int rank) {
    return progress.contains(rank) && progress.at(rank).on(info.group).receives_from_any;
  };
  return info.is_compared() && std::ranges::none_of(info.ranks, receives_from_any);
}

}  // namespace

Trust trust_in(ChannelKey key, const ChannelInfo& info, const ProgressByRank& progress) {
  std::set<std::uint64_t> captured;
  for (const int rank : info.ranks) {
    const auto found = progress.find(rank);
    if (found == progress.end()) continue;
    captured.insert(found->second.on(info.is_pair() ? info.group : key).captured);
  }
  if (captured.size() > 1) return Trust::kNone;
  return captured.empty() || captured.contains(0) ? Trust::kFull : Trust::kUncertain;
}

bool Comparison::has_mismatch(ChannelKey key) const {
  const auto state = states_.find(key);
  return state != states_.end() && state->second.has_mismatch;
}

bool Comparison::differ(const Sums& a, const Sums& b) const {
  return a.calls != b.calls || (!loose_dtypes_ && a.dtypes != b.dtypes);
}

// The range ends at the lowest count that two ranks have reached, and up to which one of those has
// not been compared. So while the slowest rank stands still, the others are compared with each
// other.
std::optional<CallRange> Comparison::next_range(ChannelKey key, const ChannelInfo& info,
                                                const ProgressByRank& progress,
                                                const std::vector<int>& active) {
  State& state = states_[key];
  // For each rank, how many calls it has issued, and how many of those have been compared.
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranks;
  std::uint64_t compared_on_all = UINT64_MAX;
  for (const int rank : info.ranks) {
    if (!std::ranges::binary_search(active, rank)) continue;
    compared_on_all = std::min(compared_on_all, state.compared[rank]);
    const auto found = progress.find(rank);
    if (found == progress.end()) continue;
    ranks.emplace_back(found->second.on(key).issued, state.compared[rank]);
  }
  if (!is_paired_in_order(info, progress) || state.has_mismatch ||
      trust_in(key, info, progress) == Trust::kNone)
    return std::nullopt;
  std::ranges::sort(ranks, std::greater());
  std::optional<CallRange> range;
  std::uint64_t least_compared = UINT64_MAX;
  for (std::size_t reached = 0; const auto& [issued, compared] : ranks) {
    least_compared = std::min(least_compared, compared);
    if (++reached >= 2 && least_compared < issued) range = {key, compared_on_all, issued};
  }
  return range;
}

std::vector<Report> Comparison::compare(const Channels& channels, const ProgressByRank& progress,
                                        const std::vector<int>& active) {
  constexpr std::size_t kMaxRangesInAQuestion = 2048;
  std::erase_if(states_, [&](const auto& entry) { return !channels.contains(entry.first); });
  std::vector<Report> reports;
  std::vector<CallRange> ranges;
  for (const auto& [key, info] : channels) {
    if (const auto range = next_range(key, info, progress, active)) ranges.push_back(*range);
    if (ranges.size() == kMaxRangesInAQuestion)
      compare_ranges(std::exchange(ranges, {}), channels, progress, reports);
  }
  compare_ranges(ranges, channels, progress, reports);
  return reports;
}

std::vector<Report> Comparison::compare_with_departed(const Channels& channels,
                                                      const ProgressByRank& progress,
                                                      const std::vector<int>& active) {
  const auto has_left = [&](int rank) {
    return progress.contains(rank) && progress.at(rank).is_leaving &&
           !std::ranges::binary_search(active, rank);
  };
  std::vector<Report> reports;
  for (const auto& [key, info] : channels) {
    const auto departed = std::ranges::find_if(info.ranks, has_left);
    if (departed == info.ranks.end() || has_mismatch(key) || !is_paired_in_order(info, progress) ||
        trust_in(key, info, progress) != Trust::kFull) {
      continue;
    }
    const ChannelProgress last = progress.at(*departed).on(key);
    const CallRange range = {key, 0, last.issued};
    std::optional<Report> report;
    std::uint64_t balance = 0;
    std::size_t level_ranks = 0;
    for (const int rank : info.ranks) {
      if (!progress.contains(rank) || progress.at(rank).on(key).issued != last.issued) continue;
      const Sums sums = progress.at(rank).on(key).sums;
      if (differ(sums, last.sums)) report = report_of_unknown_calls(range, info, *departed, rank);
      balance += sums.balance;
      ++level_ranks;
    }
    if (!report && level_ranks == info.ranks.size() && balance != 0)
      report = report_of_unknown_splits(range, info);
    if (!report) continue;
    states_[key].has_mismatch = true;
    reports.emplace_back(std::move(*report)).is_fatal = true;
  }
  return reports;
}

void Comparison::compare_ranges(const std::vector<CallRange>& ranges, const Channels& channels,
                                const ProgressByRank& progress, std::vector<Report>& reports) {
  std::set<int> asked;
  for (const CallRange& range : ranges) {
    for (const int rank : channels.at(range.channel).ranks) {
      if (progress.contains(rank)) asked.insert(rank);
    }
  }
  const auto answers =
      inquirer_.ask<SumsByChannel>({asked.begin(), asked.end()}, Question::kSums, ranges);
  for (const CallRange& range : ranges) {
    const ChannelInfo& info = channels.at(range.channel);
    std::vector<int> reached;
    std::map<int, RangeSums> sums;
    for (const int rank : info.ranks) {
      const auto answer = answers.find(rank);
      if (answer == answers.end() || progress.at(rank).on(range.channel).issued < range.last)
        continue;
      reached.push_back(rank);
      if (answer->second.contains(range.channel)) sums[rank] = answer->second.at(range.channel);
    }
    if (reached.size() < 2) continue;
    std::map<int, std::uint64_t>& compared = states_[range.channel].compared;
    for (const int rank : reached) compared[rank] = std::max(compared[rank], range.last);
    if (auto report = compare_range(range, info, sums)) {
      report->is_fatal = trust_in(range.channel, info, progress) == Trust::kFull;
      reports.push_back(std::move(*report));
    }
  }
}

std::optional<Report> Comparison::compare_range(const CallRange& range, const ChannelInfo& info,
                                                const std::map<int, RangeSums>& sums) {
  if (sums.size() < 2) return std::nullopt;
  const auto& [first_rank, first] = *sums.begin();
  std::optional<int> with_other_calls;
  std::optional<int> with_other_lines;
  std::uint64_t balance = 0;
  for (const auto& [rank, each] : sums) {
    balance += each.sums.balance;
    if (differ(each.sums, first.sums)) with_other_calls = rank;
    if (each.has_lines && first.has_lines && each.sums.lines != first.sums.lines)
      with_other_lines = rank;
  }
  State& state = states_[range.channel];
  if (!with_other_calls) {
    if (with_other_lines && !state.partings.is_full()) {
      note_partings(fetch_pairs(range, first_rank, *with_other_lines), info);
    }
    if (sums.size() < info.ranks.size() || balance == 0) return std::nullopt;
    state.has_mismatch = true;
    return report_splits(range, info);
  }
  state.has_mismatch = true;
  CallPairs pairs = fetch_pairs(range, first_rank, *with_other_calls);
  const auto mismatch = std::ranges::find_if(
      pairs, [&](const auto& pair) { return differ(pair.first.terms, pair.second.terms); });
  note_partings({pairs.begin(), mismatch}, info);
  auto report = mismatch != pairs.end() ? report_mismatch(mismatch->first, info) : std::nullopt;
  return report ? report : report_of_unknown_calls(range, info, first_rank, *with_other_calls);
}

// The calls of the range agree in all but their splits.
Report Comparison::report_splits(const CallRange& range, const ChannelInfo& info) {
  struct Total {
    CallView call;
    std::uint64_t balance = 0;
    std::size_t ranks = 0;
  };
  std::map<std::uint64_t, Total> by_number;
  for (const auto& [rank, list] : inquirer_.ask<CallList>(info.ranks, Question::kHistory, range)) {
    for (const CallView& call : list.calls) {
      Total& total = by_number[call.number];
      total = {call, total.balance + call.terms.balance, total.ranks + 1};
    }
  }
  for (const auto& [number, total] : by_number) {
    if (total.ranks < info.ranks.size() || total.balance == 0) continue;
    const std::map<int, CallList> lists = fetch_call(total.call, info.ranks);
    if (lists.size() < info.ranks.size()) break;
    const auto counts = [&](int rank) { return lists.at(info.ranks[rank]).counts.data(); };
    auto mismatch = compare_counts(Op::kAllToAll, info.ranks, counts);
    if (!mismatch) break;
    for (int& rank : mismatch->ranks) rank = info.ranks[rank];
    return mismatch_report(
        range.channel,
        cat(total.call.where(info), ": ", mismatch->text, status_.explain(sites_in(lists))),
        mismatch->ranks);
  }
  return report_of_unknown_splits(range, info);
}

Comparison::CallPairs Comparison::fetch_pairs(const CallRange& range, int first_rank,
                                              int second_rank) {
  auto lists = inquirer_.ask<CallList>({first_rank, second_rank}, Question::kHistory, range);
  const std::vector<CallView>& theirs = lists[second_rank].calls;
  CallPairs pairs;
  for (const CallView& call : lists[first_rank].calls) {
    const auto other = std::ranges::lower_bound(theirs, call.number, {}, &CallView::number);
    if (other != theirs.end() && other->number == call.number) pairs.emplace_back(call, *other);
  }
  return pairs;
}

std::map<int, CallList> Comparison::fetch_call(const CallView& call,
                                               const std::vector<int>& ranks) {
  const CallRange range = {call.channel, call.number - 1, call.number};
  auto lists = inquirer_.ask<CallList>(ranks, Question::kHistory, range);
  std::erase_if(lists, [](const auto& entry) { return entry.second.calls.empty(); });
  return lists;
}

void Comparison::note_partings(const CallPairs& pairs, const ChannelInfo& info) {
  for (const auto& [call, other] : pairs) {
    if (call.terms.lines == other.terms.lines) continue;
    const std::uint32_t lines = line_term(0, call.site.line()) + line_term(1, other.site.line());
    if (states_[call.channel].partings.is_new_parting(call.number, lines)) {
      status_.note_parting(
          describe_parting(call.where(info), sites_in(fetch_call(call, info.ranks))));
    }
  }
}

// There is none if the ranks that differ have not answered.
std::optional<Report> Comparison::report_mismatch(const CallView& call, const ChannelInfo& info) {
  // The report is more useful if it has the ranks that are only a little behind, too.
  constexpr int kMaxAttempts = 10;
  std::map<int, CallList> lists;
  for (int attempt = 0; attempt < kMaxAttempts && lists.size() < info.ranks.size(); ++attempt) {
    if (attempt > 0) std::this_thread::sleep_for(2 * kTick);
    lists.merge(fetch_call(call, info.ranks));
  }
  std::vector<RanksAndCall> variants;
  std::vector<Sums> terms;
  for (const auto& [rank, list] : lists) {
    const CallView& own = list.calls[0];
    const auto same =
        std::ranges::find_if(terms, [&](const Sums& each) { return !differ(each, own.terms); });
    const std::size_t index = same - terms.begin();
    if (index == variants.size()) {
      terms.push_back(own.terms);
      variants.push_back({{}, own.describe()});
    }
    variants[index].ranks.push_back(rank);
  }
  if (variants.size() < 2) return std::nullopt;
  const auto has_same_calls = [&](const Sums& each) { return each.calls == terms[0].calls; };
  const char* remark = "";
  if (variants[0].call == variants[1].call) {
    remark = ". The sizes or dtypes of their separate tensors differ.";
  } else if (std::ranges::all_of(terms, has_same_calls)) {
    remark = ". STRETTO_LOOSE_DTYPES=1 allows this.";
  }
  const auto count_ranks = [](const RanksAndCall& variant) { return variant.ranks.size(); };
  return mismatch_report(call.channel,
                         cat(call.where(info), ": ", describe_calls(variants), remark,
                             status_.explain(sites_in(lists))),
                         std::ranges::min(variants, {}, count_ranks).ranks);
}

}  // namespace stretto::detail::watch
