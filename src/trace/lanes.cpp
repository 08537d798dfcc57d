#include "trace/lanes.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <set>

#include "base/text.h"

namespace stretto::detail::trace {

const char* state_of(const Entry& entry) {
  constexpr std::array kStates = {"queued", "unfinished", "done", "failed"};
  return kStates.at(static_cast<std::size_t>(entry.state));
}

Lane lay_out(const Trace& trace, const RankTrace& rank, Time end, std::size_t max_calls) {
  Lane lane;
  std::set<std::uint32_t> blocked_channels;
  for (std::size_t i = rank.calls.size() - std::min(max_calls, rank.calls.size());
       i < rank.calls.size(); ++i) {
    const Entry& entry = rank.calls[i];
    const Time begin = entry.started != 0 ? entry.started : entry.issued;
    Time last = trace.timed() ? entry.finished : entry.waited;
    if (entry.is_open()) {
      const bool is_behind =
          !blocked_channels.insert(entry.channel).second && entry.state == State::kQueued;
      last = is_behind ? begin : end;
    }
    lane.bars.push_back({&entry, 0, {begin, std::max(begin, last)}});
  }
  std::ranges::stable_sort(lane.bars, {}, [](const Bar& bar) { return bar.time.begin; });
  // The rows of each stream or group, by the time from which they are free.
  std::map<std::string, std::multimap<Time, std::size_t>> rows_by_name;
  std::map<std::uint32_t, std::size_t> blocked_rows;  // By channel.
  for (Bar& bar : lane.bars) {
    const auto blocked = blocked_rows.find(bar.entry->channel);
    if (bar.entry->is_open() && bar.time.length() == 0 && blocked != blocked_rows.end()) {
      bar.row = blocked->second;
      continue;
    }
    const std::string& stream = trace.channels[bar.entry->channel].stream;
    const std::string name = stream.empty() ? trace.group_of(bar.entry->channel).name : stream;
    auto& free_at = rows_by_name[name];
    const auto after = free_at.upper_bound(bar.time.begin);
    if (after != free_at.begin()) {
      bar.row = free_at.extract(std::prev(after)).mapped();
    } else {
      bar.row = lane.rows.size();
      lane.rows.push_back(free_at.empty() ? name : cat(name, " (", free_at.size() + 1, ")"));
    }
    free_at.emplace(bar.time.end, bar.row);
    if (bar.entry->is_open()) blocked_rows.try_emplace(bar.entry->channel, bar.row);
  }
  return lane;
}

}  // namespace stretto::detail::trace
