// How the judge's questions read the CallLog.
#include <algorithm>

#include "base/numbers.h"
#include "watch/call_log.h"
#include "watch/logged_call.h"

namespace stretto::detail::watch {
namespace {

// A failure is explained at once or not at all, so it is not kept for long.
constexpr Duration kFailureMemory = std::chrono::seconds(5);
// The oldest running calls are enough to tell what a rank waits for.
constexpr std::size_t kMaxRunningListed = 1024;

// Null if the call has been forgotten, or has not been made.
const LoggedChannel::Past* find_past(const LoggedChannel& channel, std::uint64_t number) {
  if (channel.history.empty() || number < channel.history.front().call.number) return nullptr;
  const std::uint64_t index = number - channel.history.front().call.number;
  return index < channel.history.size() ? &channel.history[index] : nullptr;
}

CallList with_sites(CallList list) {
  for (const CallView& call : list.calls) {
    const std::uint16_t index = call.site.index();
    if (!list.sites.contains(index)) list.sites[index] = text_of_site(index);
  }
  return list;
}

}  // namespace

// Each rank of a channel weights its sums by its own hash minus the next rank's. Those weights add
// up to zero, and so do the products if the sums are equal.
std::uint64_t CallLog::checksum(std::span<const int> global_ranks) {
  const auto is_among = [&](int rank) { return std::ranges::binary_search(global_ranks, rank); };
  std::uint64_t total = 0;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, channel] : channels_) {
    const std::vector<int>& ranks = channel->info.ranks;
    if (!channel->info.is_compared() || !std::ranges::all_of(ranks, is_among)) continue;
    const std::size_t own = std::ranges::find(ranks, global_rank_) - ranks.begin();
    const int next = ranks[(own + 1) % ranks.size()];
    const Sums& sums = channel->progress.sums;
    total += (sums.calls + sums.dtypes) * (mix64(key + global_rank_) - mix64(key + next));
    total += sums.balance;
  }
  return total;
}

bool CallLog::has_calls() {
  const std::scoped_lock lock(mutex_);
  return calls_ > 0;
}

RankProgress CallLog::progress_locked(Clock::time_point now) {
  const auto is_old = [&](const auto& entry) { return now - entry.second->ended > kFailureMemory; };
  if (std::erase_if(failed_, is_old) > 0) ++version_;
  RankProgress progress = {.version = version_,
                           .has_failed_call = !failed_.empty(),
                           .has_forgotten_groups = has_forgotten_groups_};
  for (const auto& [key, channel] : channels_) progress.channels[key] = channel->progress;
  for (const auto* calls : {&running_, &unobserved_}) {
    if (calls->empty()) continue;
    progress.oldest_open =
        std::max<Duration>(progress.oldest_open, now - calls->begin()->second->issued);
  }
  if (last_end_ != Clock::time_point()) progress.since_last_end = now - last_end_;
  return progress;
}

RankProgress CallLog::progress() {
  const std::scoped_lock lock(mutex_);
  return progress_locked(Clock::now());
}

std::map<ChannelKey, ChannelInfo> CallLog::describe_channels(std::span<const ChannelKey> keys) {
  std::map<ChannelKey, ChannelInfo> described;
  const std::scoped_lock lock(mutex_);
  for (const ChannelKey key : keys) {
    if (const auto found = channels_.find(key); found != channels_.end()) {
      described[key] = found->second->info;
    }
  }
  return described;
}

SumsByChannel CallLog::sums(std::span<const CallRange> ranges) {
  SumsByChannel sums;
  const std::scoped_lock lock(mutex_);
  for (const CallRange& range : ranges) {
    const auto found = channels_.find(range.channel);
    if (found == channels_.end()) continue;
    LoggedChannel& channel = *found->second;
    while (channel.history.size() > 1 && channel.history.front().call.number < range.after) {
      channel.history.pop_front();
    }
    const LoggedChannel::Past* const first = find_past(channel, range.after);
    const LoggedChannel::Past* const last = find_past(channel, range.last);
    if (last == nullptr) continue;
    RangeSums& each = sums[range.channel] = {last->sums, first != nullptr || range.after == 0};
    if (first != nullptr) each.sums.lines -= first->sums.lines;
  }
  return sums;
}

CallList CallLog::history(const CallRange& range) {
  CallList list;
  std::unique_lock lock(mutex_);
  if (const auto found = channels_.find(range.channel); found != channels_.end()) {
    for (const auto& [call, sums, counts] : found->second->history) {
      if (call.number <= range.after || call.number > range.last) continue;
      list.calls.push_back(call);
      if (range.last == range.after + 1) list.counts = counts;
    }
  }
  lock.unlock();
  return with_sites(std::move(list));
}

CallList CallLog::open_calls() {
  std::vector<std::pair<std::uint64_t, CallView>> by_order;
  std::unique_lock lock(mutex_);
  const auto now = Clock::now();
  CallList list = {progress_locked(now)};
  for (const auto& [thread, is_blocked] : waiters())
    list.progress.waits_only_on_stream |= !is_blocked;
  for (const auto* calls : {&running_, &unobserved_, &failed_}) {
    for (std::size_t listed = 0; const auto& [order, call] : *calls) {
      if (listed++ >= kMaxRunningListed && !call->view.is_awaited) continue;
      // Without streams, a send or a receive costs nothing until it is awaited.
      const bool counts_from_wait = call->channel->info.is_pair() &&
                                    !call->channel->info.is_stream_ordered &&
                                    call->waited != Clock::time_point();
      by_order.emplace_back(order, call->view).second.age =
          now - (counts_from_wait ? call->waited : call->issued);
    }
  }
  lock.unlock();
  std::ranges::sort(by_order, {}, &std::pair<std::uint64_t, CallView>::first);
  for (const auto& [order, call] : by_order) list.calls.push_back(call);
  return with_sites(std::move(list));
}

std::map<pthread_t, bool> CallLog::waiters() const {
  std::map<pthread_t, bool> threads;
  for (const auto* calls : {&running_, &unobserved_}) {
    for (const auto& [order, call] : *calls) {
      if (!call->view.is_awaited) continue;
      threads[call->waiter] |=
          !call->channel->info.is_stream_ordered || call->view.state == CallState::kInBackend;
    }
  }
  return threads;
}

WaitingThreads CallLog::waiting_threads() {
  WaitingThreads waiting = {WaitingThreads::Calls::kWatched};
  const std::scoped_lock lock(mutex_);
  for (const auto& [thread, is_blocked] : waiters()) waiting.without_limit.push_back(thread);
  return waiting;
}

}  // namespace stretto::detail::watch
