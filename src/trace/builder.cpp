#include "trace/builder.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/numbers.h"
#include "base/text.h"

namespace stretto::detail::trace {

std::uint32_t TraceBuilder::channel(const std::string& key, std::string_view name,
                                    std::vector<int> ranks, std::string_view stream) {
  const auto [group, new_group] = groups_.try_emplace(key, trace_.groups.size());
  if (new_group) trace_.groups.push_back({clean_text(name), {}});
  if (std::vector<int>& known = trace_.groups[group->second].ranks; known.empty()) {
    const std::set distinct(ranks.begin(), ranks.end());
    if (distinct.size() != ranks.size() ||
        (!ranks.empty() && (*distinct.begin() < 0 || *distinct.rbegin() >= kMaxTracedRanks))) {
      reject("the ranks of group ", quote(clean_text(name)), " must differ, and be from 0 to ",
             kMaxTracedRanks - 1);
    }
    known = std::move(ranks);
  }
  const auto [channel, new_channel] =
      channels_.try_emplace({group->second, std::string(stream)}, trace_.channels.size());
  if (new_channel) trace_.channels.push_back({group->second, clean_text(stream)});
  return channel->second;
}

void TraceBuilder::add_known_members(std::uint32_t channel, std::span<const int> ranks) {
  seen_in_[trace_.channels[channel].group].insert(ranks.begin(), ranks.end());
}

std::uint32_t TraceBuilder::intern_details(RankTrace& rank, CallDetails details) {
  for (auto* splits : {&details.in_splits, &details.out_splits}) {
    if (std::ranges::adjacent_find(*splits, std::not_equal_to()) == splits->end()) splits->clear();
  }
  if (!keep_details_ || details == rank.details[0]) return 0;
  // The first details of a new rank start a new index.
  if (rank.details.size() == 1) details_.clear();
  const auto [found, is_new] = details_.try_emplace(details, rank.details.size());
  if (is_new) rank.details.push_back(std::move(details));
  return found->second;
}

RankTrace& TraceBuilder::add(RankTrace rank) {
  if (rank.rank < 0 || rank.rank >= kMaxTracedRanks) {
    reject("its rank is ", rank.rank, ", but must be from 0 to ", kMaxTracedRanks - 1);
  }
  std::set<std::uint32_t> used;
  for (const Entry& entry : rank.calls) used.insert(entry.channel);
  for (const std::uint32_t channel : used) add_known_members(channel, {{rank.rank}});
  if (const auto earlier = trace_.ranks.find(rank.rank); earlier != trace_.ranks.end()) {
    trace_.notes.push_back(
        cat(earlier->second.file, " is left out: ", rank.file, " is of rank ", rank.rank, " too."));
  }
  const int number = rank.rank;
  return trace_.ranks.insert_or_assign(number, std::move(rank)).first->second;
}

void TraceBuilder::infer_group_ranks() {
  int world = trace_.ranks.empty() ? 0 : trace_.ranks.rbegin()->first + 1;
  for (const auto& [group, seen] : seen_in_)
    world = std::max(world, seen.empty() ? 0 : *seen.rbegin() + 1);
  for (std::uint32_t index = 0; index < trace_.groups.size(); ++index) {
    TracedGroup& group = trace_.groups[index];
    if (!group.ranks.empty()) continue;
    group.guessed = !worlds_.contains(index);
    if (group.guessed) {
      group.ranks.assign(seen_in_[index].begin(), seen_in_[index].end());
    } else {
      group.ranks = iota(world);
    }
  }
}

Trace TraceBuilder::finish() && {
  infer_group_ranks();
  for (auto& [number, rank] : trace_.ranks) {
    std::vector<bool> is_member;
    is_member.reserve(trace_.channels.size());
    for (const TracedChannel& channel : trace_.channels) {
      is_member.push_back(trace_.groups[channel.group].group_rank_of(number) >= 0);
    }
    for (Entry& entry : rank.calls) {
      const std::size_t size = trace_.group_of(entry.channel).ranks.size();
      const CallDetails& details = rank.details_of(entry);
      const auto fits = [&](const std::vector<std::uint64_t>& splits, std::uint64_t total) {
        return splits.empty() || (splits.size() == size && std::ranges::max(splits) <= total &&
                                  std::reduce(splits.begin(), splits.end()) == total);
      };
      if (!fits(details.in_splits, entry.in) || !fits(details.out_splits, entry.out)) {
        entry.details = 0;
        entry.flags |= Entry::kNoSplits;
      }
      const int lowest = entry.op() == Op::kRecv ? kAnySource : 0;
      if (entry.signature.root < lowest || entry.signature.root >= static_cast<int>(size)) {
        entry.signature.root = 0;
        entry.flags |= Entry::kNoRoot;
      }
    }
    const auto foreign =
        std::erase_if(rank.calls, [&](const Entry& entry) { return !is_member[entry.channel]; });
    if (foreign > 0) {
      trace_.notes.push_back(cat(rank.file, ": ", foreign, " calls are left out, because rank ",
                                 number, " is not in their groups."));
    }
  }
  return std::move(trace_);
}

}  // namespace stretto::detail::trace
