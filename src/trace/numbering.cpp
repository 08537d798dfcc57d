#include "trace/numbering.h"

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace stretto::detail::trace {

void number_in_order(RankTrace& rank) {
  std::map<std::pair<std::uint32_t, bool>, const Entry*> latest;
  for (Entry& entry : rank.calls) {
    const Entry* before = std::exchange(latest[{entry.channel, is_transfer(entry.op())}], &entry);
    if (entry.number == 0) entry.number = before != nullptr ? before->number + 1 : 1;
    if (before != nullptr && before->number == entry.number) entry.part = before->part + 1;
  }
}

void number_collectives_apart(Trace& trace) {
  std::set<std::uint32_t> shared;
  for (const auto& [number, rank] : trace.ranks) {
    std::map<std::uint32_t, std::uint64_t> last_collectives;
    std::set<std::uint32_t> after_transfer;
    for (const Entry& entry : rank.calls) {
      if (is_transfer(entry.op())) {
        after_transfer.insert(entry.channel);
        continue;
      }
      // A gap in the numbers after a transfer shows that the transfer may have taken one.
      const std::uint64_t last = std::exchange(last_collectives[entry.channel], entry.number);
      if (after_transfer.erase(entry.channel) > 0 && entry.number > last + 1)
        shared.insert(entry.channel);
    }
  }
  for (auto& [number, rank] : trace.ranks) {
    std::map<std::uint32_t, std::uint64_t> counts;
    for (Entry& entry : rank.calls) {
      if (!shared.contains(entry.channel) || is_transfer(entry.op())) continue;
      if (entry.part == 0) ++counts[entry.channel];
      entry.number = counts[entry.channel];
    }
  }
}

}  // namespace stretto::detail::trace
