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
namespace {

// Turns "src/train.py:88 in step" into "train.py:88 in step".
std::string_view without_folders(std::string_view line) { return line.substr(line.rfind('/') + 1); }

void append_rank(RankTrace& earlier, RankTrace later) {
  // The later file's calls may have been numbered from 1 again.
  using Sequence = std::pair<std::uint32_t, bool>;
  std::map<Sequence, std::uint64_t> last_numbers;
  std::map<Sequence, std::uint64_t> offsets;
  for (const Entry& entry : earlier.calls)
    last_numbers[{entry.channel, is_transfer(entry.op())}] = entry.number;
  for (Entry& entry : later.calls) {
    const Sequence sequence = {entry.channel, is_transfer(entry.op())};
    const std::uint64_t last = last_numbers[sequence];
    entry.number += offsets.try_emplace(sequence, entry.number <= last ? last : 0).first->second;
    if (entry.details != 0) entry.details += earlier.details.size();
  }
  const auto append = [](auto& to, const auto& from) {
    to.insert(to.end(), from.begin(), from.end());
  };
  append(earlier.calls, later.calls);
  append(earlier.details, later.details);
  append(earlier.steps, later.steps);
  append(earlier.actions, later.actions);
  append(earlier.computing, later.computing);
  merge_intervals(earlier.computing);
  earlier.truncated |= later.truncated;
}

}  // namespace

void TraceBuilder::note(const std::string& text) {
  if (notes_.insert(text).second) trace_.notes.push_back(text);
}

std::uint16_t TraceBuilder::intern_site(const SiteText& site) {
  std::string key = site.describe(true);
  if (const auto found = sites_.find(key); found != sites_.end()) return found->second;
  if (!site.is_known() || trace_.sites.size() > UINT16_MAX) return 0;
  trace_.sites.push_back({site, mix64(hash_of(without_folders(site.place.view()))) +
                                    hash_of(without_folders(site.caller.view()))});
  return sites_[std::move(key)] = trace_.sites.size() - 1;
}

std::uint32_t TraceBuilder::channel(const std::string& key, std::string_view name,
                                    std::vector<int> ranks, std::string_view stream) {
  const auto [group, new_group] = groups_.try_emplace(key, trace_.groups.size());
  if (new_group) trace_.groups.push_back({name.empty() ? "unnamed" : clean_text(name), {}});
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
  // `details_` indexes only the rank that is being read, so a new rank starts it afresh.
  if (rank.details.size() == 1) details_.clear();
  const auto [found, is_new] = details_.try_emplace(details, rank.details.size());
  if (is_new) rank.details.push_back(std::move(details));
  return found->second;
}

bool TraceBuilder::continues(const RankTrace& rank) const {
  const auto earlier = trace_.ranks.find(rank.rank);
  return earlier != trace_.ranks.end() && rank.process != 0 &&
         earlier->second.process == rank.process && !rank.calls.empty() &&
         rank.calls.front().issued > last_issues_.at(rank.rank);
}

RankTrace& TraceBuilder::add(RankTrace rank) {
  if (rank.rank < 0 || rank.rank >= kMaxTracedRanks) {
    reject("its rank is ", rank.rank, ", but must be from 0 to ", kMaxTracedRanks - 1);
  }
  std::set<std::uint32_t> used;
  for (const Entry& entry : rank.calls) used.insert(entry.channel);
  for (const std::uint32_t channel : used) add_known_members(channel, {{rank.rank}});
  const bool is_continuation = continues(rank);
  last_issues_[rank.rank] = rank.calls.empty() ? 0 : rank.calls.back().issued;
  if (const auto earlier = trace_.ranks.find(rank.rank); earlier != trace_.ranks.end()) {
    if (is_continuation) {
      append_rank(earlier->second, std::move(rank));
      return earlier->second;
    }
    // Files in different folders may be of different runs, which must not be mixed.
    const auto folder_of = [](const std::string& file) {
      return file.substr(0, file.rfind('/') + 1);
    };
    const std::string text =
        cat(earlier->second.file, " is left out: ", rank.file, " is of rank ", rank.rank, " too.");
    if (folder_of(earlier->second.file) == folder_of(rank.file)) {
      trace_.notes.push_back(text);
    } else {
      trace_.gaps.push_back(text);
    }
  }
  const int number = rank.rank;
  return trace_.ranks.insert_or_assign(number, std::move(rank)).first->second;
}

void TraceBuilder::infer_group_ranks() {
  int world =
      std::max(trace_.world_size, trace_.ranks.empty() ? 0 : trace_.ranks.rbegin()->first + 1);
  for (const auto& [group, seen] : seen_in_)
    world = std::max(world, seen.empty() ? 0 : *seen.rbegin() + 1);
  // PyTorch numbers its ranks without gaps.
  if (trace_.format == Format::kFlightRecorder || trace_.format == Format::kLog)
    trace_.world_size = world;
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

void TraceBuilder::make_consistent(RankTrace& rank) {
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
    // If the sizes do not fit an even split, the dump may have recorded uneven segments as one
    // tensor.
    const bool gathers =
        entry.op() == Op::kAllGather && entry.out > 0 && entry.out != entry.in * size;
    const bool scatters = entry.op() == Op::kReduceScatter && entry.in != entry.out * size;
    if ((gathers || scatters) && entry.details == 0 && trace_.format == Format::kFlightRecorder &&
        !trace_.group_of(entry.channel).guessed)
      entry.flags |= Entry::kNoSplits;
    const int lowest = entry.op() == Op::kRecv ? kAnySource : 0;
    if (entry.signature.root < lowest || entry.signature.root >= static_cast<int>(size)) {
      entry.signature.root = 0;
      entry.flags |= Entry::kNoRoot;
    }
  }
  std::map<std::uint32_t, bool> is_foreign;  // By channel.
  const auto foreign = std::erase_if(rank.calls, [&](const Entry& entry) {
    const auto [known, is_new] = is_foreign.try_emplace(entry.channel);
    if (is_new) known->second = trace_.group_of(entry.channel).group_rank_of(rank.rank) < 0;
    return known->second;
  });
  if (foreign == 0) return;
  trace_.gaps.push_back(cat(rank.file, ": ", foreign, " calls are left out, because rank ",
                            rank.rank, " is not in their groups."));
}

Trace TraceBuilder::finish() && {
  infer_group_ranks();
  std::map<std::string_view, int> uses_of_name;
  for (const TracedGroup& group : trace_.groups) ++uses_of_name[group.name];
  for (TracedGroup& group : trace_.groups) {
    group.shares_name = uses_of_name[group.name] > 1 && !group.ranks.empty();
    group.is_sorted = std::ranges::is_sorted(group.ranks);
  }
  for (auto& [number, rank] : trace_.ranks) make_consistent(rank);
  return std::move(trace_);
}

}  // namespace stretto::detail::trace
