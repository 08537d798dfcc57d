#include "watch/standstill.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "group/absence.h"
#include "group/wording.h"

namespace stretto::detail::watch {
namespace {

using CallId = std::pair<ChannelKey, std::uint64_t>;

CallId id_of(const OpenCall& call) { return {call.view.channel, call.view.number}; }

bool is_unobserved(const OpenCall& call) { return call.view.state == CallState::kUnobserved; }

// Whether no rank can finish the call before all have begun it. Any other call may finish early on
// some rank, because the backend buffers its data.
bool needs_all_ranks(const OpenCall& call) {
  const Op op = call.view.signature.op;
  return op == Op::kBarrier ||
         (call.view.count > 0 &&
          (op == Op::kAllReduce || op == Op::kAllGather || op == Op::kReduceScatter));
}

// Whether it certainly keeps the later calls on its stream from starting.
bool blocks_stream(const OpenCall& call) {
  if (!call.channel->is_stream_ordered || !call.view.is_awaited || call.has_failed()) return false;
  return !is_unobserved(call) || needs_all_ranks(call);
}

// Whether `later`, of the same rank, cannot start before `call` has finished.
bool holds_up(const OpenCall& call, const OpenCall& later) {
  return blocks_stream(call) && call.view.stream == later.view.stream &&
         later.view.order > call.view.awaited_after;
}

}  // namespace

bool OpenCall::matters() const {
  return !is_transfer(view.signature.op) || view.is_awaited || channel->is_stream_ordered ||
         has_failed();
}

Standstill::Standstill(const Channels& channels, const ProgressByRank& progress,
                       const std::map<int, CallList>& lists)
    : progress_(progress), lists_(lists) {
  std::map<ChannelKey, bool> is_trusted;
  std::map<CallId, std::vector<int>> absent;
  for (const auto& [rank, list] : lists) {
    for (const CallView& view : list.calls) {
      const auto channel = channels.find(view.channel);
      if (channel == channels.end()) continue;
      const auto [trusted, is_first] = is_trusted.try_emplace(view.channel);
      if (is_first)
        trusted->second = trust_in(view.channel, channel->second, progress) != Trust::kNone;
      if (!trusted->second) continue;
      OpenCall call = {rank, view, &channel->second, list.site_of(view)};
      const auto [ranks, is_new] = absent.try_emplace(id_of(call));
      if (is_new) {
        std::ranges::copy_if(call.channel->ranks, std::back_inserter(ranks->second),
                             [&](int member) { return !has_issued(member, call); });
      }
      call.absent = ranks->second;
      open_[rank].push_back(std::move(call));
    }
  }
  drop_unobserved_that_have_run();
}

bool Standstill::has_issued(int rank, const OpenCall& call) const {
  // A rank's list comes with counts of the same moment.
  const auto list = lists_.find(rank);
  const auto known = progress_.find(rank);
  if (list == lists_.end() && known == progress_.end()) return false;
  const RankProgress& progress = list != lists_.end() ? list->second.progress : known->second;
  const bool may_take_any_send =
      call.view.signature.op == Op::kSend && progress.on(call.channel->group).receives_from_any;
  const bool may_have_forgotten =
      progress.has_forgotten_groups && !progress.channels.contains(call.view.channel);
  return may_take_any_send || may_have_forgotten ||
         progress.on(call.view.channel).issued >= call.view.number;
}

// Simulates the streams. A call can run once all its ranks have issued it, and none has it behind a
// call that blocks its stream and cannot run.
void Standstill::drop_unobserved_that_have_run() {
  struct Node {
    int obstacles = 0;
    std::vector<CallId> holds_up;
  };
  std::map<CallId, Node> nodes;
  for (const auto& [rank, calls] : open_) {
    std::map<std::uint64_t, const OpenCall*> last_blocker;  // By stream.
    for (const OpenCall& call : calls) {
      Node& node = nodes[id_of(call)];
      if (!call.absent.empty() || (!is_unobserved(call) && !call.has_failed())) ++node.obstacles;
      const OpenCall*& blocker = last_blocker[call.view.stream];
      if (blocker != nullptr && holds_up(*blocker, call)) {
        ++node.obstacles;
        nodes[id_of(*blocker)].holds_up.push_back(id_of(call));
      }
      if (blocks_stream(call)) blocker = &call;
    }
  }
  std::deque<CallId> runnable;
  for (const auto& [id, node] : nodes) {
    if (node.obstacles == 0) runnable.push_back(id);
  }
  for (; !runnable.empty(); runnable.pop_front()) {
    for (const CallId& next : nodes[runnable.front()].holds_up) {
      if (--nodes[next].obstacles == 0) runnable.push_back(next);
    }
  }
  for (auto& [rank, calls] : open_) {
    std::erase_if(calls, [&](const OpenCall& call) {
      return is_unobserved(call) && nodes[id_of(call)].obstacles == 0;
    });
  }
}

// The calls of which one must finish before the rank can go on.
std::vector<const OpenCall*> Standstill::first_calls_of(int rank) const {
  std::vector<const OpenCall*> awaited_by_threads;
  std::vector<const OpenCall*> others;
  const OpenCall* first_on_a_stream = nullptr;
  const OpenCall* first_blocker = nullptr;
  for (const OpenCall& call : open_.at(rank)) {
    if (call.has_failed() || !call.matters()) continue;
    if (!call.channel->is_stream_ordered) {
      (call.view.is_awaited ? awaited_by_threads : others).push_back(&call);
    } else if (blocks_stream(call)) {
      if (first_blocker == nullptr) first_blocker = &call;
    } else if (first_on_a_stream == nullptr && first_blocker == nullptr && !is_unobserved(call)) {
      first_on_a_stream = &call;
    }
  }
  // A thread that waits for a future may need any of the calls.
  std::vector<const OpenCall*> first = awaited_by_threads.empty() ? others : awaited_by_threads;
  for (const OpenCall* call : {first_on_a_stream, first_blocker}) {
    if (call != nullptr) first.push_back(call);
  }
  return first;
}

// How certain it is that the rank cannot get a further call going. If that call is `on_stream`, it
// is enough that the rank's stream is blocked, and otherwise its threads must be.
ThreadState Standstill::state_of(int rank, bool on_stream) const {
  const std::vector<const OpenCall*> first = first_calls_of(rank);
  const bool is_stream_blocked =
      std::ranges::any_of(first, [](auto* call) { return blocks_stream(*call); });
  const bool is_misleading =
      lists_.at(rank).progress.waits_only_on_stream && !(on_stream && is_stream_blocked);
  const ThreadState state = is_misleading ? ThreadState::kRunning : progress_.at(rank).threads;
  // A thread that waits for a GPU looks like one that computes, so any call on a device may have a
  // waiter. The exception is a receive that is not awaited, which may have been posted early.
  const auto may_be_awaited_unseen = [](const OpenCall* call) {
    return call->view.is_on_device && call->channel->is_stream_ordered &&
           (call->view.is_awaited || call->view.signature.op != Op::kRecv);
  };
  return std::ranges::any_of(first, may_be_awaited_unseen) ? std::max(state, ThreadState::kUnclear)
                                                           : state;
}

// Whether that rank has had the call for this long, behind one of its first calls.
bool Standstill::is_stuck_behind_earlier_call(int rank, const OpenCall& call, Duration least_time,
                                              ThreadState least_state) const {
  const auto calls = open_.find(rank);
  if (!call.channel->is_stream_ordered || calls == open_.end()) return false;
  const auto theirs = std::ranges::find(calls->second, id_of(call), id_of);
  if (theirs == calls->second.end() || theirs->view.age < least_time) return false;
  return std::ranges::any_of(first_calls_of(rank), [&](const OpenCall* first) {
    if (first >= &*theirs || !first->channel->is_stream_ordered) return false;
    if (first->view.batch != 0 && first->view.batch == theirs->view.batch) return false;
    // A send that its receiver has issued may end in a buffer, once it gets its turn on the GPU.
    const bool may_be_buffered =
        first->view.is_on_device && first->absent.empty() && first->view.signature.op == Op::kSend;
    if (holds_up(*first, *theirs) && !may_be_buffered) return true;
    // Calls on different streams may run side by side. But if both are known to stand still though
    // all ranks have issued them, they do not. On a GPU they may also be queued behind long
    // kernels.
    const bool may_be_queued =
        theirs->view.is_on_device && theirs->view.age < warning_time(call.channel->timeout);
    return !is_unobserved(*first) && !is_unobserved(*theirs) && first->absent.empty() &&
           !(may_be_queued && least_state == ThreadState::kBlocked);
  });
}

WaitGraph Standstill::waits(Duration least_time, ThreadState least_state) const {
  std::set<std::pair<int, bool>> unable_to_issue;  // By rank, and whether the call is on a stream.
  for (const auto& [rank, calls] : open_) {
    for (const bool on_stream : {false, true}) {
      if (state_of(rank, on_stream) >= least_state) unable_to_issue.emplace(rank, on_stream);
    }
  }
  WaitGraph graph;
  std::map<CallId, std::vector<int>> late_ranks_by_call;
  for (const auto& [rank, calls] : open_) {
    const std::vector<const OpenCall*> first = first_calls_of(rank);
    const auto is_recent = [&](const OpenCall* call) { return call->view.age < least_time; };
    if (progress_.at(rank).since_last_end < least_time || std::ranges::any_of(first, is_recent))
      continue;
    for (const OpenCall* call : first) {
      const auto [late, is_new] = late_ranks_by_call.try_emplace(id_of(*call));
      if (is_new && call->absent.empty()) {
        std::ranges::copy_if(
            call->channel->ranks, std::back_inserter(late->second), [&](int member) {
              return is_stuck_behind_earlier_call(member, *call, least_time, least_state);
            });
      }
      BlockedCall blocked = {.rank = rank, .site = call->site};
      blocked.awaited_ranks = call->absent.empty() ? late->second : call->absent;
      std::erase(blocked.awaited_ranks, rank);
      for (const int awaited : blocked.awaited_ranks) {
        if (call->absent.empty() ||
            unable_to_issue.contains({awaited, call->channel->is_stream_ordered}))
          blocked.awaited.push_back(awaited);
      }
      const std::string where = call->view.where(*call->channel);
      blocked.text = blocked.awaited_ranks.empty()
                         ? cat(where, ": ", call->view.describe(), ", which all ranks have started")
                         : describe_wait(where, call->view.describe(), blocked.awaited_ranks);
      graph[rank].push_back(std::move(blocked));
    }
  }
  return graph;
}

}  // namespace stretto::detail::watch
