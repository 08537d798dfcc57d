#include "trace/dumped_job.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>

#include "base/numbers.h"
#include "trace/pytorch_calls.h"
#include "trace/pytorch_fields.h"
#include "trace/user_frames.h"

namespace stretto::detail::trace {
namespace {

// A process numbers its groups in the order of their creation, which is also that of their names.
// So if the two lists are equally long, they match item by item.
void identify_by_order(GroupStatus& status) {
  if (!status.is_in_order_of_creation || status.by_id.size() != status.channels.size()) return;
  std::map<std::int64_t, std::uint32_t> matched;
  for (const auto& [id, counters] : status.by_id)
    matched.emplace(id, status.channels[matched.size()]);
  if (std::ranges::includes(matched, status.channels_by_id))
    status.channels_by_id = std::move(matched);
}

// What all dumps together show of one channel.
struct ChannelExtent {
  std::uint64_t last_seen = 0;  // The last collective that is listed, or is counted as unfinished.
  std::uint64_t issued_by_all = UINT64_MAX;
  bool has_transfers = false;
};

void add_unlisted_call(RankTrace& rank, std::uint32_t channel, std::uint64_t number, Time time) {
  const auto is_it = [&](const Entry& entry) {
    return entry.channel == channel && entry.number == number;
  };
  if (std::ranges::any_of(rank.calls, is_it)) return;
  rank.calls.push_front({.signature = {},
                         .number = number,
                         .issued = rank.calls.empty() ? time : rank.calls.front().issued,
                         .channel = channel,
                         .flags = Entry::kNoOp,
                         .state = State::kQueued});
}

}  // namespace

std::uint32_t DumpedJob::channel_of(TraceBuilder& builder, std::string_view name,
                                    std::string_view description, Json ranks) {
  const auto read = [&] {
    const std::uint32_t channel =
        channel_for(builder, std::string(name), std::string(description), ranks_in(ranks));
    if (description == "default_pg") builder.mark_as_world(channel);
    return channel;
  };
  if (!ranks.is_text()) return read();
  const std::hash<std::string_view> hash;
  const std::uint64_t key = mix64(hash(name)) + hash(ranks.text());
  const auto known = channels_.find(key);
  return known != channels_.end() ? known->second : channels_.emplace(key, read()).first->second;
}

std::uint16_t DumpedJob::site_of(TraceBuilder& builder, Json frames) {
  UserFrames found;
  for (const Json frame : frames.items()) {
    const auto line = static_cast<int>(frame["line"].integer().value_or(0));
    if (!found.add({frame["filename"].text(), line, frame["name"].text()})) break;
  }
  const auto [site, is_new] = sites_.try_emplace(found.hash());
  if (is_new) site->second = builder.intern_site(found.site());
  return site->second;
}

// Finds the group that each id stands for. Where `identify_by_order` cannot tell, a rank is taken
// to use the id that the group's other ranks use.
void DumpedJob::identify_groups(const Trace& trace) {
  std::map<std::uint32_t, std::optional<std::int64_t>> common_ids;
  for (auto& [rank, status] : statuses_) {
    std::erase_if(status.channels, [&, rank = rank](std::uint32_t channel) {
      return trace.group_of(channel).group_rank_of(rank) < 0;
    });
    identify_by_order(status);
    for (const auto& [id, channel] : status.channels_by_id) {
      std::optional<std::int64_t>& common = common_ids.try_emplace(channel, id).first->second;
      if (common != id) common.reset();
    }
  }
  for (auto& [rank, status] : statuses_) {
    std::set<std::uint32_t> identified;
    for (const auto& [id, channel] : status.channels_by_id) identified.insert(channel);
    for (const std::uint32_t channel : status.channels) {
      const std::optional<std::int64_t> id = common_ids[channel];
      if (id && !identified.contains(channel)) status.channels_by_id.try_emplace(*id, channel);
    }
  }
}

// The counters hold the number of the last call of any kind, and transfers have numbers of their
// own. So they are used only on a channel that shows no transfer, and only if they do not lie
// beyond all its known collectives.
void DumpedJob::apply_statuses(Trace& trace) {
  identify_groups(trace);
  std::vector<ChannelExtent> extents(trace.channels.size());
  for (const auto& [number, rank] : trace.ranks) {
    for (const Entry& entry : rank.calls) {
      ChannelExtent& extent = extents[entry.channel];
      extent.has_transfers |= is_transfer(entry.op());
      extent.last_seen = std::max(extent.last_seen, entry.number);
    }
  }
  const auto for_each_row = [&](const auto& visit) {
    for (const auto& [rank, status] : statuses_) {
      for (const auto& [id, channel] : status.channels_by_id) {
        const auto row = status.by_id.find(id);
        if (row != status.by_id.end() && !extents[channel].has_transfers &&
            row->second.finished <= row->second.issued) {
          visit(trace.ranks.at(rank), channel, row->second, extents[channel]);
        }
      }
    }
  };
  for_each_row([](RankTrace&, std::uint32_t, Counters counters, ChannelExtent& extent) {
    extent.issued_by_all = std::min(extent.issued_by_all, counters.issued);
    if (counters.finished < counters.issued)
      extent.last_seen = std::max(extent.last_seen, counters.issued);
  });
  const Time time = to_time(trace.span().begin);
  for_each_row(
      [&](RankTrace& rank, std::uint32_t channel, Counters counters, ChannelExtent& extent) {
        if (counters.issued > extent.last_seen) return;
        rank.counters[channel] = counters;
        // The counters lag a little, so only a call that some rank has not issued is surely
        // unfinished.
        const std::uint64_t blocked = extent.issued_by_all + 1;
        if (counters.finished < blocked && blocked <= counters.issued)
          add_unlisted_call(rank, channel, blocked, time);
      });
}

}  // namespace stretto::detail::trace
