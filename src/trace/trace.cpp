#include "trace/trace.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <set>
#include <string_view>
#include <utility>

#include "base/text.h"

namespace stretto::detail::trace {

std::uint64_t Entry::count_per_peer(std::size_t size) const {
  if (op() == Op::kAllToAll) return in / size;
  if (input_is_per_peer(op())) return out;
  return output_is_per_peer(op()) ? in : std::max(in, out);
}

int TracedGroup::group_rank_of(int rank) const {
  const auto found =
      is_sorted ? std::ranges::lower_bound(ranks, rank) : std::ranges::find(ranks, rank);
  return found == ranks.end() || *found != rank ? -1 : static_cast<int>(found - ranks.begin());
}

std::string short_rank_list(const std::vector<int>& ranks) {
  constexpr std::size_t kMaxCharacters = 80;
  std::string text = rank_list(ranks);
  if (text.size() <= kMaxCharacters) return text;
  return cat(text.substr(0, text.rfind(',', kMaxCharacters / 2)), " and others (", ranks.size(),
             " in all)");
}

void merge_intervals(std::vector<Interval>& intervals, Time gap) {
  std::ranges::sort(intervals, {}, &Interval::begin);
  std::size_t kept = 0;
  for (const Interval interval : intervals) {
    if (kept == 0 || interval.begin - intervals[kept - 1].end > gap) intervals[kept++] = interval;
    intervals[kept - 1].end = std::max(intervals[kept - 1].end, interval.end);
  }
  intervals.resize(kept);
}

std::string_view name_of(Format format) {
  constexpr std::array kNames = {"Stretto record", "flight-recorder dump", "Kineto trace",
                                 "execution trace", "NCCL watchdog log"};
  return kNames.at(static_cast<std::size_t>(format));
}

std::string Trace::name_of(std::uint32_t channel) const {
  const std::string& stream = channels[channel].stream;
  const TracedGroup& group = group_of(channel);
  return cat("group ", quote(group.name),
             group.shares_name ? cat(" of ", short_rank_list(group.ranks)) : "",
             stream.empty() ? "" : ", stream " + quote(stream));
}

std::string Trace::title_of(std::uint32_t channel) const {
  const std::string& stream = channels[channel].stream;
  const TracedGroup& group = group_of(channel);
  return cat(group.name, stream.empty() ? "" : "/", stream,
             group.shares_name ? cat(" (", short_rank_list(group.ranks), ")") : "");
}

std::string Trace::describe(const Entry& entry) const {
  if (entry.has(Entry::kNoOp)) return "an unknown operation";
  const std::vector<int>& members = group_of(entry.channel).ranks;
  Signature signature = entry.signature;
  if (signature.root >= 0) signature.root = members[signature.root];
  std::string text = detail::describe(signature, entry.count_per_peer(members.size()), entry.tag);
  const auto leave_out = [&](bool unknown, const std::string& words) {
    if (const auto at = text.rfind(words); unknown && at != std::string::npos)
      text.erase(at, words.size());
  };
  leave_out(entry.has(Entry::kNoReduction), ", sum");
  leave_out(entry.has(Entry::kNoRoot), cat(", root ", signature.root));
  leave_out(entry.has(Entry::kNoRoot), cat(", to rank ", signature.root));
  leave_out(entry.has(Entry::kNoRoot), cat(", from rank ", signature.root));
  leave_out(entry.has(Entry::kNoDType), "uint8");
  leave_out(entry.has(Entry::kNoCount), "[0]");
  leave_out(format != Format::kRecord, ", tag 0");
  return text;
}

Interval Trace::span() const {
  Interval span = {kMaxTime, 0};
  for (const auto& [number, rank] : ranks) {
    for (const Entry& entry : rank.calls) {
      span = {std::min(span.begin, entry.issued),
              std::max({span.end, entry.issued, entry.started, entry.finished, entry.waited})};
    }
  }
  return span.end == 0 ? Interval{} : span;
}

std::string Trace::where(const Entry& entry) const {
  if (entry.number == 0 || entry.number == Entry::kUnknownNumber) return name_of(entry.channel);
  return cat(name_of(entry.channel), is_transfer(entry.op()) ? ", point-to-point call " : ", call ",
             entry.number);
}

std::string Trace::describe_missing(const std::vector<int>& missing) const {
  return cat("There is no ", format == Format::kLog ? "timeout" : "file", " of ",
             short_rank_list(missing), ".");
}

std::vector<int> Trace::missing_from(const TracedGroup& group) const {
  std::vector<int> missing;
  std::ranges::copy_if(group.ranks, std::back_inserter(missing),
                       [&](int rank) { return !ranks.contains(rank); });
  return missing;
}

std::vector<int> Trace::missing_ranks() const {
  std::set<int> missing;
  for (int rank = 0; rank < world_size; ++rank) {
    if (!ranks.contains(rank)) missing.insert(missing.end(), rank);
  }
  for (const TracedGroup& group : groups)
    std::ranges::copy(missing_from(group), std::inserter(missing, missing.end()));
  return {missing.begin(), missing.end()};
}

const Entry& any_entry(std::span<const RankCall> participants) {
  return *std::ranges::find_if(participants, [](RankCall participant) {
            return participant.entry != nullptr;
          })->entry;
}

void for_each_collective(
    const Trace& trace,
    const std::function<bool(std::uint32_t, std::span<const RankCall>)>& visit) {
  const auto key = [](const Entry* entry) { return std::pair(entry->number, entry->part); };
  std::vector<std::map<int, std::vector<const Entry*>>> calls_by_channel(trace.channels.size());
  for (const auto& [number, rank] : trace.ranks) {
    for (const Entry& entry : rank.calls) {
      if (!is_transfer(entry.op()) && entry.number != 0)
        calls_by_channel[entry.channel][number].push_back(&entry);
    }
  }
  for (std::uint32_t channel = 0; channel < calls_by_channel.size(); ++channel) {
    if (calls_by_channel[channel].empty()) continue;
    std::vector<RankCall> participants;
    std::vector<std::span<const Entry* const>> left;
    for (const int member : trace.group_of(channel).ranks) {
      if (!trace.ranks.contains(member)) continue;
      std::vector<const Entry*>& rank_calls = calls_by_channel[channel][member];
      if (!std::ranges::is_sorted(rank_calls, {}, key))
        std::ranges::stable_sort(rank_calls, {}, key);
      participants.push_back({&trace.ranks.at(member)});
      left.emplace_back(rank_calls);
    }
    // Merges the ranks' sorted calls: each turn takes the lowest number that any rank has left.
    for (;;) {
      const Entry* lowest = nullptr;
      for (const auto& rank_calls : left) {
        if (!rank_calls.empty() && (lowest == nullptr || key(rank_calls[0]) < key(lowest)))
          lowest = rank_calls[0];
      }
      if (lowest == nullptr) break;
      for (std::size_t i = 0; i < left.size(); ++i) {
        participants[i].entry = nullptr;
        if (left[i].empty() || key(left[i][0]) != key(lowest)) continue;
        participants[i].entry = left[i][0];
        left[i] = left[i].subspan(1);
      }
      if (!visit(channel, participants)) break;
    }
  }
}

std::vector<ProgramEvent> program_events(const std::deque<Entry>& calls) {
  std::vector<ProgramEvent> events;
  Time latest = 0;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    latest = std::max(latest, calls[i].issued);
    events.push_back({latest, false, i});
    if (calls[i].waited != 0) events.push_back({std::max(latest, calls[i].waited), true, i});
  }
  std::ranges::stable_sort(events, {}, &ProgramEvent::time);
  return events;
}

}  // namespace stretto::detail::trace
