#include "trace/logged_job.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/text.h"
#include "trace/pytorch_calls.h"
#include "trace/pytorch_fields.h"

namespace stretto::detail::trace {
namespace {

// A log does not list a group's members, but it gives each rank's place, which is its rank within
// the group.
struct LoggedGroup {
  bool is_world() const { return name == "0" || description == "default_pg"; }

  // Most groups are evenly spaced, so the ranks between those that were seen can be filled in. The
  // result is empty if they are not.
  std::vector<int> spaced_members() const {
    if (ranks_by_place.size() < 2) return {};
    const auto [first_place, first] = *ranks_by_place.begin();
    const auto [last_place, last] = *ranks_by_place.rbegin();
    const std::int64_t stride = (last - first) / (last_place - first_place);
    std::vector<int> ranks = spaced_ranks(first - first_place * stride, stride, last_place + 1);
    const auto fits = [&](const auto& each) { return ranks[each.first] == each.second; };
    if (ranks.empty() || !std::ranges::all_of(ranks_by_place, fits)) return {};
    return ranks;
  }

  std::string name;
  std::string description;
  std::map<int, int> ranks_by_place = {};
  // Some releases print a number that each process counts for itself, and so give different groups
  // one name. That shows when two ranks claim one place.
  bool is_ambiguous = false;
};

// The oldest releases name no group. There, the calls with the same number are taken to be in the
// same group.
std::string key_of_group(const LogMessage& message) {
  if (message.group) return *message.group;
  return cat("call ", message.timed_out ? message.timed_out->number : 0);
}

Time issue_of(const LogMessage& message) { return to_time(message.time - message.waited); }

}  // namespace

bool LoggedJob::add(const Source& source) {
  LogContents more = scan_log(source);
  if (more.messages.empty() && more.highest_rank < 0) return false;
  log_.exceptions.merge(more.exceptions);
  log_.hides_repeats |= more.hides_repeats;
  log_.highest_rank = std::max(log_.highest_rank, more.highest_rank);
  log_.stated_size = std::max(log_.stated_size, more.stated_size);
  std::ranges::move(more.messages, std::back_inserter(log_.messages));
  return true;
}

bool LoggedJob::has_timeouts() const {
  return std::ranges::any_of(log_.messages, [](const LogMessage& message) {
    return message.timed_out && (message.rank >= 0 || message.group_rank >= 0);
  });
}

// Where ranks have prefixes, a message without one is only the text of an exception that repeats
// an earlier message.
void LoggedJob::assign_ranks(TraceBuilder& builder) {
  const bool has_prefixes = std::ranges::any_of(log_.messages, [](const LogMessage& message) {
    return message.timed_out && message.rank >= 0;
  });
  if (!has_prefixes) {
    builder.note(
        "The log has no prefixes such as [rank5], so each rank's place in its group is taken for "
        "its rank.");
    for (LogMessage& message : log_.messages) message.rank = message.group_rank;
  }
  std::erase_if(log_.messages, [](const LogMessage& message) { return message.rank < 0; });
}

// A job that restarts may hang again. A rank is in a later hang if it issued its call after it had
// already logged a timeout.
void LoggedJob::keep_last_hang(TraceBuilder& builder) {
  constexpr Time kRoundingOfTimes = 2'000'000'000;
  std::map<int, Time> first_timeouts;
  Time start = 0;
  for (const LogMessage& message : log_.messages) {
    if (!message.timed_out || message.time == 0) continue;
    const Time first = first_timeouts.try_emplace(message.rank, message.time).first->second;
    if (issue_of(message) <= first + kRoundingOfTimes) continue;
    start = issue_of(message);
    first_timeouts = {{message.rank, message.time}};
  }
  if (start == 0) return;
  builder.note("The log has several hangs, and only the last is examined.");
  std::erase_if(log_.messages, [&](const LogMessage& message) { return message.time < start; });
}

// A timeout does not name its group, but a later message of the same rank about that call does.
void LoggedJob::link_timeouts_to_groups() {
  std::map<std::pair<int, std::uint64_t>, const LogMessage*> with_group;
  for (const LogMessage& message : log_.messages) {
    const auto call = message.timed_out ? message.timed_out->number : message.failed_call;
    if (call && message.group) with_group.try_emplace({message.rank, *call}, &message);
  }
  // A rank may have been killed between the two messages. Its peers' messages about the same number
  // then give the group, if they all name the same.
  std::map<std::uint64_t, const LogMessage*> by_call;
  for (const auto& [key, message] : with_group) {
    const LogMessage*& common = by_call.try_emplace(key.second, message).first->second;
    if (common != nullptr && common->group != message->group) common = nullptr;
  }
  for (LogMessage& message : log_.messages) {
    if (!message.timed_out || message.group) continue;
    const auto own = with_group.find({message.rank, message.timed_out->number});
    const LogMessage* const other =
        own != with_group.end() ? own->second : by_call[message.timed_out->number];
    if (other == nullptr) continue;
    message.group = other->group;
    message.description = other->description;
    // The "[Rank 1]" of a timeout is the process's place in whichever group has logged first.
    message.group_rank = own != with_group.end() ? other->group_rank : -1;
  }
}

// Returns the channel of each message.
std::vector<std::uint32_t> LoggedJob::find_channels(TraceBuilder& builder) const {
  std::map<std::string, LoggedGroup> groups;
  for (const LogMessage& message : log_.messages) {
    LoggedGroup& group = groups[key_of_group(message)];
    group.name = message.group.value_or("");
    if (group.description.empty()) group.description = message.description;
    if (message.group_rank < 0) continue;
    const int rank =
        group.ranks_by_place.try_emplace(message.group_rank, message.rank).first->second;
    group.is_ambiguous |= rank != message.rank;
  }
  std::vector<std::uint32_t> channels;
  std::set<std::uint32_t> described;
  for (const LogMessage& message : log_.messages) {
    const std::string key = key_of_group(message);
    const LoggedGroup& group = groups.at(key);
    channels.push_back(builder.channel(
        group.is_ambiguous ? cat(key, "/", message.rank) : key,
        group.is_world() ? "default_pg" : title_of_group(group.name, group.description), {}));
    builder.add_known_members(channels.back(), {{message.rank}});
    if (group.is_ambiguous || !described.insert(channels.back()).second) continue;
    builder.add_known_members(channels.back(), group.spaced_members());
    if (group.is_world()) builder.mark_as_world(channels.back());
  }
  return channels;
}

std::vector<RankTrace> LoggedJob::finish(TraceBuilder& builder) {
  assign_ranks(builder);
  sort_by_time(log_.messages);
  keep_last_hang(builder);
  link_timeouts_to_groups();
  const std::vector<std::uint32_t> channels = find_channels(builder);
  std::map<int, RankTrace> ranks;
  std::set<std::uint32_t> with_transfers;
  std::set<std::pair<int, std::uint32_t>> timed_out;
  for (std::size_t i = 0; i < channels.size(); ++i) {
    const LogMessage& message = log_.messages[i];
    RankTrace& rank = ranks[message.rank];
    // One release prints an uninitialised number for a group that has finished no call.
    if (const auto counters = message.counters)
      rank.counters[channels[i]] = {
          counters->issued, counters->finished <= counters->issued ? counters->finished : 0};
    // Later timeouts in a group are of calls that were queued behind the first.
    if (!message.timed_out || !timed_out.insert({message.rank, channels[i]}).second) continue;
    Entry& entry = rank.calls.emplace_back(*message.timed_out);
    entry.channel = channels[i];
    entry.issued = issue_of(message);
    entry.site = builder.intern_site(message.site);
    if (is_transfer(entry.op())) with_transfers.insert(entry.channel);
  }
  std::vector<RankTrace> all;
  const Time last_time = issue_of(log_.messages.back());
  for (auto& [number, rank] : ranks) {
    rank.rank = number;
    rank.only_unfinished = true;
    rank.tells_waits = false;
    std::ranges::stable_sort(rank.calls, {}, &Entry::issued);
    std::erase_if(rank.counters,
                  [&](const auto& each) { return with_transfers.contains(each.first); });
    // A rank may have reported its counters, and been killed before its own call timed out.
    for (const auto& [channel, counters] : rank.counters) {
      if (counters.finished == counters.issued || timed_out.contains({number, channel})) continue;
      Entry& entry = rank.calls.emplace_back(unknown_entry(false));
      entry.number = counters.finished + 1;
      entry.issued = last_time;
      entry.channel = channel;
      entry.state = State::kQueued;
    }
    all.push_back(std::move(rank));
  }
  builder.trace().logged_errors = log_.exceptions;
  if (log_.hides_repeats)
    builder.trace().gaps.emplace_back(
        "Ray has left out messages that repeat; set RAY_DEDUP_LOGS=0.");
  builder.trace().world_size = std::max(log_.highest_rank + 1, log_.stated_size);
  if (log_.stated_size <= std::max(log_.highest_rank, all.back().rank)) {
    builder.note(
        cat("The log does not say how many ranks there are. The highest that it mentions is ",
            std::max(log_.highest_rank, all.back().rank), "."));
  }
  return all;
}

}  // namespace stretto::detail::trace
