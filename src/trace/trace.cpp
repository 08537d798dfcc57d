#include "trace/trace.h"

#include <set>

#include "base/text.h"

namespace stretto::detail::trace {

std::uint64_t Entry::piece(std::size_t size) const {
  if (op() == Op::kAllToAll) return in / size;
  if (input_is_per_peer(op())) return out;
  return output_is_per_peer(op()) ? in : std::max(in, out);
}

int GroupInfo::place_of(int rank) const {
  const auto found = std::ranges::find(ranks, rank);
  return found == ranks.end() ? -1 : static_cast<int>(found - ranks.begin());
}

std::string_view name_of(Format format) {
  constexpr std::array kNames = {"Stretto record", "flight-recorder dump", "Kineto trace",
                                 "execution trace"};
  return kNames.at(static_cast<std::size_t>(format));
}

std::string Trace::name_of(std::uint32_t channel) const {
  const std::string& stream = channels[channel].stream;
  return cat("group ", quote(group_of(channel).name),
             stream.empty() ? "" : ", stream " + quote(stream));
}

std::string Trace::describe(const Entry& entry) const {
  const std::vector<int>& members = group_of(entry.channel).ranks;
  Signature signature = entry.signature;
  if (signature.root >= 0) signature.root = members[signature.root];
  std::string text = detail::describe(signature, entry.piece(members.size()), entry.tag);
  const auto leave_out = [&](bool unknown, const std::string& words) {
    if (const auto at = text.rfind(words); unknown && at != std::string::npos)
      text.erase(at, words.size());
  };
  leave_out(entry.has(Entry::kNoReduction), ", sum");
  leave_out(entry.has(Entry::kNoRoot), cat(", root ", signature.root));
  leave_out(entry.has(Entry::kNoDType), "uint8");
  leave_out(format != Format::kRecord, ", tag 0");
  return text;
}

Interval Trace::span() const {
  Interval span = {kLatest, 0};
  for (const auto& [number, rank] : ranks) {
    for (const Entry& entry : rank.calls) {
      span = {std::min(span.begin, entry.issued),
              std::max({span.end, entry.issued, entry.started, entry.finished, entry.waited})};
    }
  }
  return span.end == 0 ? Interval{} : span;
}

std::string Trace::where(const Entry& entry) const {
  return cat(name_of(entry.channel), is_transfer(entry.op()) ? ", point-to-point call " : ", call ",
             entry.number);
}

std::vector<int> Trace::missing_from(const GroupInfo& group) const {
  std::vector<int> missing;
  std::ranges::copy_if(group.ranks, std::back_inserter(missing),
                       [&](int rank) { return !ranks.contains(rank); });
  return missing;
}

std::vector<int> Trace::missing_ranks() const {
  std::set<int> missing;
  for (const GroupInfo& group : groups)
    std::ranges::copy(missing_from(group), std::inserter(missing, missing.end()));
  return {missing.begin(), missing.end()};
}

const Entry& any_entry(std::span<const Party> parties) {
  return *std::ranges::find_if(parties, [](Party party) { return party.entry != nullptr; })->entry;
}

void for_each_collective(const Trace& trace,
                         const std::function<bool(std::uint32_t, std::span<const Party>)>& visit) {
  const auto key = [](const Entry* entry) { return std::pair(entry->number, entry->part); };
  std::vector<std::map<int, std::vector<const Entry*>>> lines(trace.channels.size());
  for (const auto& [number, rank] : trace.ranks) {
    for (const Entry& entry : rank.calls) {
      if (!is_transfer(entry.op()) && entry.number != 0)
        lines[entry.channel][number].push_back(&entry);
    }
  }
  for (std::uint32_t channel = 0; channel < lines.size(); ++channel) {
    std::vector<Party> parties;
    std::vector<std::span<const Entry* const>> left;
    for (const int member : trace.group_of(channel).ranks) {
      if (!trace.ranks.contains(member)) continue;
      std::vector<const Entry*>& line = lines[channel][member];
      if (!std::ranges::is_sorted(line, {}, key)) std::ranges::stable_sort(line, {}, key);
      parties.push_back({&trace.ranks.at(member)});
      left.emplace_back(line);
    }
    for (;;) {
      const Entry* lowest = nullptr;
      for (const auto& line : left) {
        if (!line.empty() && (lowest == nullptr || key(line[0]) < key(lowest))) lowest = line[0];
      }
      if (lowest == nullptr) break;
      for (std::size_t i = 0; i < left.size(); ++i) {
        parties[i].entry =
            !left[i].empty() && key(left[i][0]) == key(lowest) ? left[i][0] : nullptr;
        if (parties[i].entry != nullptr) left[i] = left[i].subspan(1);
      }
      if (!visit(channel, parties)) break;
    }
  }
}

std::vector<Moment> moments_of(const std::deque<Entry>& calls) {
  std::vector<Moment> moments;
  Time latest = 0;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    latest = std::max(latest, calls[i].issued);
    moments.push_back({latest, false, i});
    if (calls[i].waited != 0) moments.push_back({std::max(latest, calls[i].waited), true, i});
  }
  std::ranges::stable_sort(moments, {}, &Moment::time);
  return moments;
}

}  // namespace stretto::detail::trace
