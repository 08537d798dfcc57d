// How the hooks write the CallLog.
#include "watch/call_log.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "status/status_page.h"
#include "watch/call_recorder.h"
#include "watch/logged_call.h"

namespace stretto::detail::watch {
namespace {

// These bound the log's memory, whatever the judge and the backends do.
constexpr std::size_t kMaxHistory = 32768;
constexpr std::size_t kMaxRunning = 16384;
constexpr std::size_t kMaxUnobserved = 1024;  // A GPU's queue holds about as many launches.
constexpr std::size_t kMaxFailed = 16;
constexpr std::size_t kMaxAnnounced = 64;
constexpr std::size_t kMaxRetired = 64;

Sums terms_of(const Announcement& call, int rank) {
  Signature signature = call.signature;
  if (is_transfer(signature.op)) signature = {Op::kSend, signature.dtype};
  const std::uint64_t dtypes = call.dtypes + static_cast<std::uint64_t>(signature.dtype);
  const std::uint64_t strictly = reduces(signature.op) ? dtypes : size_of(signature.dtype);
  signature.dtype = DType::kUInt8;
  return {mix64(mix64(mix64(signature.word()) + strictly) + call.sizes), dtypes,
          is_transfer(signature.op) ? 0U : call.site.line(), balance_of(call.counts, rank)};
}

void keep_latest(std::map<std::uint64_t, CallLog::CallHandle>& calls,
                 const CallLog::CallHandle& call, std::size_t limit) {
  calls[call->view.order] = call;
  if (calls.size() > limit) calls.erase(calls.begin());
}

}  // namespace

CallLog::CallLog(ProcessStatus& status, int global_rank, std::string name)
    : status_(status),
      global_rank_(global_rank),
      name_(std::move(name)),
      recorder_(std::make_unique<CallRecorder>(status.record())) {}

CallLog::~CallLog() = default;

CallLog::GroupHandle CallLog::add_group(const std::string& id, ChannelInfo info) {
  info.name = clean_text(info.name);
  std::uint64_t hash = hash_of(cat(id, "/", info.device));
  for (const int rank : info.ranks) hash = mix64(hash + rank);
  const auto group = std::make_shared<LoggedGroup>();
  group->own_rank =
      static_cast<int>(std::ranges::find(info.ranks, global_rank_) - info.ranks.begin());
  group->label = {quote(info.name) + (info.device.empty() ? "" : " on " + info.device)};
  const std::scoped_lock lock(mutex_);
  const ChannelKey key = mix64(hash + incarnations_[hash]++) | 1;
  group->collectives = std::make_shared<LoggedChannel>(LoggedChannel{key, std::move(info)});
  channels_[key] = group->collectives;
  return group;
}

// The group's counts stay for a while, or this rank would look absent from the calls that it has
// made.
void CallLog::retire_group(const GroupHandle& group) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(group->is_retired, true)) return;
  retired_.push_back(group);
  const auto is_of_group = [&](const auto& entry) { return entry.second->group == group; };
  std::erase_if(failed_, is_of_group);
  std::erase_if(running_, is_of_group);
  std::erase_if(unobserved_, is_of_group);
  std::erase_if(by_work_, is_of_group);
  ++version_;
  if (retired_.size() <= kMaxRetired) return;
  channels_.erase(retired_.front()->collectives->key);
  for (const auto& [peer, pair] : retired_.front()->pairs) channels_.erase(pair->key);
  retired_.pop_front();
  has_forgotten_groups_ = true;
}

void CallLog::note_captured_call(const GroupHandle& group) {
  const std::scoped_lock lock(mutex_);
  ++group->collectives->progress.captured;
}

std::shared_ptr<LoggedChannel> CallLog::channel_of(LoggedGroup& group, Signature signature) {
  if (!is_transfer(signature.op)) return group.collectives;
  std::shared_ptr<LoggedChannel>& pair = group.pairs[{signature.op, signature.root}];
  if (pair) return pair;
  LoggedChannel& whole = *group.collectives;
  ChannelInfo info = whole.info;
  info.group = whole.key;
  info.ranks = {global_rank_};
  if (signature.root == kAnySource) {
    whole.progress.receives_from_any = true;
  } else {
    info.ranks.insert(signature.op == Op::kSend ? info.ranks.end() : info.ranks.begin(),
                      whole.info.ranks[signature.root]);
  }
  // What a rank sends to itself and what it receives from itself are counted apart.
  const bool is_alone = info.ranks.front() == info.ranks.back();
  ChannelKey key = is_alone ? whole.key + static_cast<std::uint64_t>(signature.op) : whole.key;
  for (const int rank : info.ranks) key = mix64(key + rank);
  pair = std::make_shared<LoggedChannel>(LoggedChannel{key | 1, std::move(info)});
  return channels_[pair->key] = pair;
}

CallLog::CallHandle CallLog::announce(const GroupHandle& group, Announcement announcement) {
  status_.publish_site(announcement.site);
  const std::vector<int>& ranks = group->collectives->info.ranks;
  Signature signature = announcement.signature;
  if (signature.root >= std::ssize(ranks) || signature.root < kAnySource) return nullptr;
  if (signature.root != kAnySource) signature.root = ranks[signature.root];
  const auto call = std::make_shared<LoggedCall>();
  call->group = group;
  call->view = {.signature = signature,
                .count = announcement.count,
                .terms = terms_of(announcement, group->own_rank),
                .stream = announcement.stream,
                .batch = announcement.batch,
                .site = announcement.site,
                .is_on_device = announcement.is_on_device};
  call->announcement = std::move(announcement);
  call->issued = Clock::now();
  const std::scoped_lock lock(mutex_);
  call->channel = channel_of(*group, call->announcement.signature);
  call->view.channel = call->channel->key;
  call->view.order = call->view.awaited_after = ++calls_;
  if (announced_.size() == kMaxAnnounced) announced_.erase(announced_.begin());
  announced_.push_back(call);
  return call;
}

void CallLog::give_number(const CallHandle& call) {
  LoggedChannel& channel = *call->channel;
  CallView& view = call->view;
  view.number = ++channel.progress.issued;
  view.shown_number = channel.info.is_pair() ? ++call->group->transfers : view.number;
  Sums& sums = channel.progress.sums;
  sums.calls += mix64(view.terms.calls + mix64(view.number));
  sums.dtypes += mix64(view.terms.dtypes + mix64(view.number));
  sums.lines += mix64(view.terms.lines + mix64(view.number));
  sums.balance += view.terms.balance * (mix64(view.number) | 1);
  channel.history.push_back({view, sums, std::move(call->announcement.counts)});
  if (channel.history.size() > (channel.info.is_compared() ? kMaxHistory : 1))
    channel.history.pop_front();
  recorder_->note_issue(call);
}

void CallLog::note_issued(const CallHandle& call, const Issued& issued) {
  const auto [state, work, timeout] = issued;
  const std::scoped_lock lock(mutex_);
  call->view.timeout = timeout;
  ++version_;
  std::erase(announced_, call);
  // settle_announced may have mistaken this call for one that has thrown.
  failed_.erase(call->view.order);
  if (call->group->first_failed.order == call->view.order) call->group->first_failed = {};
  call->is_end_unknown = state == CallState::kUnobserved;
  if (call->view.number == 0) give_number(call);
  call->view.is_awaited = call->announcement.is_blocking && call->channel->info.is_stream_ordered;
  call->waiter = call->announcement.thread;
  if (state != CallState::kRunning) return end(call, state);
  call->view.state = state;
  running_[call->view.order] = call;
  call->work = work;
  by_work_[work] = call;
  if (call->channel->info.is_stream_ordered) call->channel->running.push_back(call);
  if (call->channel->running.size() > kMaxRunning) call->channel->running.pop_front();
  if (running_.size() > kMaxRunning)
    end(CallHandle(running_.begin()->second), CallState::kFinished);
}

void CallLog::settle_announced(Duration least_age) {
  std::unique_lock lock(mutex_);
  std::vector<CallHandle> calls = announced_;
  lock.unlock();
  const auto now = Clock::now();
  std::map<pthread_t, CallHandle> newest;
  for (const CallHandle& call : calls) newest[call->announcement.thread] = call;
  for (const CallHandle& call : calls) {
    if (now - call->issued < least_age) continue;
    // A thread that has gone on to another call may be in the same frame of PyTorch's again.
    const bool is_replaced = newest[call->announcement.thread] != call;
    const bool is_in_progress = !is_replaced && call->announcement.is_in_progress();
    const std::scoped_lock relock(mutex_);
    if (std::ranges::count(announced_, call) == 0) continue;
    if (!is_in_progress) {
      std::erase(announced_, call);
      end(call, call->view.number == 0 ? CallState::kRefused : CallState::kFailed);
    } else if (call->view.number == 0) {
      ++version_;
      give_number(call);
      call->view.is_awaited = true;
      call->waiter = call->announcement.thread;
      running_[call->view.order] = call;
    }
  }
}

CallLog::CallHandle CallLog::find(const void* work) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_work_.find(work);
  return found != by_work_.end() ? found->second : nullptr;
}

bool CallLog::is_running(const CallHandle& call) {
  const std::scoped_lock lock(mutex_);
  return call->view.state == CallState::kRunning;
}

void CallLog::mark_awaited(LoggedCall& call) {
  ++version_;
  if (!std::exchange(call.view.is_awaited, true)) call.view.awaited_after = calls_;
  if (call.announcement.is_blocking || call.waited != Clock::time_point()) return;
  call.waited = Clock::now();
  recorder_->note_wait(call);
}

void CallLog::note_wait(const CallHandle& call) {
  const std::scoped_lock lock(mutex_);
  call->waiter = pthread_self();
  mark_awaited(*call);
}

void CallLog::note_wait_of_issuer(const CallHandle& call) {
  const std::scoped_lock lock(mutex_);
  mark_awaited(*call);
}

void CallLog::note_wait_over(const CallHandle& call, bool succeeded) {
  // On a stream, a wait returns at once, and holds up what is issued after it.
  if (!succeeded || !call->channel->info.is_stream_ordered) note_end(call, succeeded);
}

void CallLog::note_end(const CallHandle& call, bool succeeded) {
  const std::scoped_lock lock(mutex_);
  if (call->view.state != CallState::kRunning) return;
  last_end_ = Clock::now();
  end(call, succeeded ? CallState::kFinished : CallState::kFailed);
  // A stream runs a channel's calls in order, and a backend may never report those that it
  // coalesces.
  for (auto& running = call->channel->running; !running.empty(); running.pop_front()) {
    const CallHandle earlier = running.front().lock();
    if (!earlier || earlier->view.state != CallState::kRunning) continue;
    if (earlier->view.order > call->view.order || !succeeded) break;
    end(earlier, CallState::kFinished);
  }
}

void CallLog::stop_observing(const CallHandle& call) {
  const std::scoped_lock lock(mutex_);
  if (call->view.state == CallState::kRunning) end(call, CallState::kUnobserved);
}

void CallLog::end(const CallHandle& call, CallState state) {
  ++version_;
  running_.erase(call->view.order);
  if (const auto found = by_work_.find(call->work);
      found != by_work_.end() && found->second == call) {
    by_work_.erase(found);
  }
  call->view.state = state;
  call->ended = Clock::now();
  recorder_->note_end(*call);
  if (call->group->is_retired) return;
  if (state == CallState::kUnobserved) keep_latest(unobserved_, call, kMaxUnobserved);
  if (state == CallState::kFailed || state == CallState::kRefused)
    keep_latest(failed_, call, kMaxFailed);
  if (state == CallState::kFailed && call->group->first_failed.order == 0)
    call->group->first_failed = call->view;
}

std::string CallLog::first_failed_call(const GroupHandle& group) {
  const std::scoped_lock lock(mutex_);
  const CallView& call = group->first_failed;
  return call.order == 0 ? "" : cat(call.where(group->collectives->info), ": ", call.describe());
}

void CallLog::give_up(const std::string& cause) {
  close();
  if (!has_given_up_.exchange(true))
    warn(cat("rank ", global_rank_, " goes on without ", name_, ": ", cause));
}

void CallLog::start_recording(bool has_file, std::uint64_t world_id) {
  const std::scoped_lock lock(mutex_);
  recorder_->start(has_file, world_id);
}

}  // namespace stretto::detail::watch
