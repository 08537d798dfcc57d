#include "coll/hier/hierarchical_collective.h"

#include <cstring>
#include <string>
#include <utility>

#include "call/overlap.h"
#include "call/route.h"
#include "coll/hier/staged_reduction.h"

namespace stretto::detail {

Coroutine HierarchicalCollective::run() {
  group().throw_if_error();
  // The calls that finish the group's set-up are not the program's.
  if (group().is_set_up()) channel_.count_call_across_hosts(calls_.site);
  started_ = true;
  std::size_t followers = 0;  // The next Calls, which have been run with an earlier one.
  while ((call_ = programs_call_ = calls_.next_with_site()) != nullptr) {
    if (group().is_set_up()) channel_.log_start(*call_, longest_segment(*call_));
    if (followers > 0) {
      --followers;
      continue;
    }
    followers = FusedCalls::count_followers(*call_, calls_.upcoming(), group(), tuning());
    if (followers > 0) {
      fused_.emplace(*call_, calls_.upcoming().first(followers), group().size(),
                     net_.network()->pool());
      call_ = &fused_->call();
    } else if (output_overlaps_input(*call_, group().rank(), group().size())) {
      call_ = &snapshot_.emplace(*call_, group().size()).call();
    }
    co_await run_call();
    if (fused_) fused_->unpack_outputs();
    fused_.reset();
  }
}

Coroutine HierarchicalCollective::run_call() {
  key_ = net_.next_collective(channel_.stream());
  has_begun_handshake_ = false;
  finished_by_handshake_ = false;
  early_bytes_ = 0;
  flows_.clear();
  if (summarizer().may_finish()) co_await finish_handshake();
  if (!finished_by_handshake_) co_await run_algorithm();
  if (!has_begun_handshake_) co_await finish_handshake();
  // A credit that nobody took would stay in the transport for ever.
  for (const auto& entry : flows_) {
    co_await await_credits(entry.first, entry.second.sent / credit_window_);
  }
  if (transfers_->unsent() > 0) co_await until_unsent(0);
}

// Two ranks that exchange their whole inputs send no more than any algorithm would, so their
// summaries may be larger. A broadcast or scatter gets half of that, beyond which chunks are
// faster.
CallSummarizer HierarchicalCollective::summarizer() const {
  const std::size_t for_pair = tuning().pair_summary / (from_root(call_->signature.op) ? 2 : 1);
  const std::size_t capacity = group().size() == 2 ? for_pair : tuning().summary;
  return {*call_, fused_ ? fused_->hash() : 0, group(), capacity, net_.network()->pool()};
}

Coroutine HierarchicalCollective::run_algorithm() {
  const Op op = call_->signature.op;
  if (counts_vary(op)) return all_to_all(*this);
  const bool has_many_hosts = group().topology().hosts() > tuning().direct_hosts;
  if (op == Op::kAllReduce && has_many_hosts &&
      !StagedReduction(*call_, group().size()).needs_all_inputs()) {
    return stepwise_all_reduce(*this);
  }
  return chunked_pipeline(*this);
}

Progress HierarchicalCollective::advance() {
  if (group().has_ended()) group().throw_if_error();
  if (!suspended_) {
    coroutine_ = run();
    suspended_ = coroutine_.handle();
  } else {
    Progress progress = poll_();
    if (progress == Progress::kBlocked) {
      net_.network()->poll();
      progress = poll_();
    }
    if (progress == Progress::kMoved) ++steps_;
    if (progress != Progress::kDone) return progress;
  }
  ++steps_;
  if (call_ != nullptr) call_->check_buffers();
  suspended_.resume();
  if (!coroutine_.handle().done()) return Progress::kMoved;
  coroutine_.await_resume();  // This rethrows the coroutine's exception, if it had one.
  return Progress::kDone;
}

// The peers hear of the failure first, so that they stop sending.
Error HierarchicalCollective::give_up(const Error& cause) {
  Error error = SupervisedCall::give_up(cause);
  net_.network()->reclaim({&transfers_, 1});
  return error;
}

Suspend HierarchicalCollective::until(std::function<Progress()> poll) {
  poll_ = std::move(poll);
  return Suspend(suspended_);
}

// The flag is set first, so the handshake itself can use `receive` and `on_host`.
Coroutine HierarchicalCollective::finish_handshake() {
  if (!std::exchange(has_begun_handshake_, true)) co_await handshake(*this, finished_by_handshake_);
}

Coroutine HierarchicalCollective::receive(int from, MatchKey key, NetBuffer& into) {
  if (!has_begun_handshake_) co_await finish_handshake();
  // While the network's version stays the same nothing has arrived, so the transport's mutex need
  // not be taken.
  std::optional<std::uint64_t> empty_at_version;
  const auto poll = [&] {
    const std::uint64_t version = net_.network()->version();
    if (std::exchange(empty_at_version, version) == version) return Progress::kBlocked;
    const std::optional<NetBuffer> message = net_.take(from, key);
    if (!message) return Progress::kBlocked;
    into = *message;
    return Progress::kDone;
  };
  net_.watch(from);
  awaited_sender_ = from;
  Suspend arrival = until(poll);
  co_await arrival;
  awaited_sender_.reset();
}

Coroutine HierarchicalCollective::await_credits(int from, std::size_t credits) {
  NetBuffer empty;
  for (std::size_t& received = flows_[from].credits_received; received < credits; ++received) {
    co_await receive(from, key(Phase::kCredit, received + 1), empty);
  }
}

Coroutine HierarchicalCollective::await_shorter_queue() {
  awaits_receivers_ = true;
  Suspend shorter = until([this] {
    return transfers_->unsent_bytes() < tuning().unsent ? Progress::kDone : Progress::kBlocked;
  });
  co_await shorter;
  awaits_receivers_ = false;
}

// Before the check, the receiver may be stopped or absent. A chunk is then copied, so that a
// failure need not wait to take the program's memory back from the engine.
Coroutine HierarchicalCollective::send_chunk(int to, MatchKey key, NetBuffer buffer) {
  if (!has_begun_handshake_ && buffer.is_borrowed()) {
    early_bytes_ += buffer.bytes();
    if (early_bytes_ <= tuning().early) {
      buffer = net_.copy_if_lent(buffer);
    } else {
      co_await finish_handshake();
    }
  }
  const std::size_t windows = flows_[to].sent++ / credit_window_;
  if (windows > 1) co_await await_credits(to, windows - 1);
  if (net_.would_lend(buffer) && transfers_->unsent_bytes() >= tuning().unsent)
    co_await await_shorter_queue();
  net_.send(to, key, buffer, transfers_);
}

Coroutine HierarchicalCollective::receive_chunk(int from, MatchKey key, NetBuffer& into) {
  co_await receive(from, key, into);
  const std::size_t received = ++flows_[from].received;
  if (received % credit_window_ == 0) {
    send(from, this->key(Phase::kCredit, received / credit_window_), {});
  }
}

Coroutine HierarchicalCollective::receive_chunk_into(int from, MatchKey key,
                                                     std::span<std::byte> into) {
  NetBuffer chunk;
  co_await receive_chunk(from, key, chunk);
  net_.unpost(from, key);
  if (!chunk.is_borrowed()) std::memcpy(into.data(), chunk.data(), into.size());
}

Coroutine HierarchicalCollective::on_host(const Call& call) {
  if (!has_begun_handshake_) co_await finish_handshake();
  Call guarded = call;
  guarded.guard = call_->guard;
  local_collective_.emplace(channel_, local_call_.emplace(guarded, channel_.size(), nullptr));
  Suspend completion = until([this] { return local_collective_->advance(); });
  co_await completion;
  local_collective_.reset();
}

Suspend HierarchicalCollective::until_unsent(std::size_t limit) {
  return until([this, limit] {
    return transfers_->unsent() <= limit ? Progress::kDone : Progress::kBlocked;
  });
}

void HierarchicalCollective::wake_on_change(Sleepers who) {
  if (local_collective_) local_collective_->wake_on_change(who);
  // An engine that is polled needs a thread for the transfers in flight, whatever this call awaits.
  if (!local_collective_ || !net_.needs_engine_threads()) net_.network()->wake_on_change(who);
}

Awaiting HierarchicalCollective::awaiting() {
  const bool is_queued = !started_ && group().is_set_up();
  std::string where = is_queued ? group().label(channel_.stream()) : channel_.where();
  Awaiting now = awaiting_in(std::move(where), programs_call_);
  now.participants = Awaiting::Participants::kOwnPace;
  if (local_collective_) now.ranks = local_collective_->awaiting().ranks;
  if (awaited_sender_) now.ranks = {*awaited_sender_};
  if (awaits_receivers_) {
    for (const int address : transfers_->borrowers()) now.ranks.push_back(net_.rank_at(address));
  }
  now.ends_by_itself = awaits_receivers_;
  now.progress = steps_;
  now.stream = channel_.stream();
  now.number = channel_.calls;
  return now;
}

}  // namespace stretto::detail
