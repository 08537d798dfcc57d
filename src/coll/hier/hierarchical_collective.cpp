#include "coll/hier/hierarchical_collective.h"

#include <string>
#include <utility>

#include "call/overlap.h"
#include "call/route.h"

namespace stretto::detail {

Coroutine HierarchicalCollective::run() {
  group().throw_if_error();
  // The calls that finish the group's set-up are not the program's.
  if (group().is_set_up()) channel_.count_call_across_hosts();
  started_ = true;
  while ((call_ = calls_.next()) != nullptr) {
    key_ = net_.next_collective(channel_.stream());
    if (group().is_set_up()) channel_.log_start(*call_, longest_segment(*call_));
    const bool moves_data = call_->signature.moves_data();
    if (moves_data && output_overlaps_input(*call_, group().rank(), group().size())) {
      call_ = &snapshot_.emplace(*call_, group().size()).call();
    }
    checked_ = false;
    finished_by_handshake_ = false;
    if (summarizer().may_finish()) co_await ensure_checked();
    if (moves_data && !finished_by_handshake_) {
      Coroutine algorithm =
          counts_vary(call_->signature.op) ? all_to_all(*this) : chunked_pipeline(*this);
      co_await algorithm;
    }
    co_await ensure_checked();
    co_await until_unsent(0);
  }
}

Progress HierarchicalCollective::advance() {
  if (group().has_ended()) group().throw_if_error();
  if (!suspended_) {
    coroutine_ = run();
    suspended_ = coroutine_.handle();
  } else if (const Progress progress = poll_(); progress != Progress::kDone) {
    if (progress == Progress::kMoved) ++steps_;
    return progress;
  }
  ++steps_;
  if (call_ != nullptr) call_->check_buffers();
  suspended_.resume();
  if (!coroutine_.handle().done()) return Progress::kMoved;
  coroutine_.await_resume();  // This rethrows the coroutine's exception, if it had one.
  return Progress::kDone;
}

Suspend HierarchicalCollective::until(std::function<Progress()> poll) {
  poll_ = std::move(poll);
  return Suspend(suspended_);
}

// The flag is set first, so the handshake itself can use `receive` and `on_host`.
Coroutine HierarchicalCollective::ensure_checked() {
  if (!std::exchange(checked_, true)) co_await handshake(*this, finished_by_handshake_);
}

Coroutine HierarchicalCollective::receive(int from, MatchKey key, NetBuffer& into) {
  if (!checked_) co_await ensure_checked();
  // The version spares a poller the transport's mutex while nothing arrives.
  std::optional<std::uint64_t> empty_at_version;
  const auto poll = [&] {
    const std::uint64_t version = net_.network()->version();
    if (std::exchange(empty_at_version, version) == version) return Progress::kBlocked;
    const std::optional<NetBuffer> message = net_.take(from, key);
    if (!message) return Progress::kBlocked;
    into = *message;
    return Progress::kDone;
  };
  awaited_sender_ = from;
  Suspend arrival = until(poll);
  co_await arrival;
  awaited_sender_.reset();
}

Coroutine HierarchicalCollective::on_host(const Call& call) {
  if (!checked_) co_await ensure_checked();
  Call guarded = call;
  guarded.guard = call_->guard;
  local_collective_.emplace(channel_, local_call_.emplace(guarded, channel_.size(), nullptr));
  Suspend completion = until([this] { return local_collective_->advance(); });
  co_await completion;
  local_collective_.reset();
}

Suspend HierarchicalCollective::until_unsent(std::size_t limit) {
  return until([this, limit] {
    return sends_->pending.load() <= limit ? Progress::kDone : Progress::kBlocked;
  });
}

void HierarchicalCollective::wake_on_change(Sleepers who) {
  if (local_collective_) {
    local_collective_->wake_on_change(who);
  } else {
    net_.network()->wake_on_change(who);
  }
}

Awaiting HierarchicalCollective::awaiting() {
  std::string where = started_ ? channel_.where() : group().label(channel_.stream());
  if (!group().is_set_up()) where = group().label() + ", set-up";
  Awaiting now = awaiting_in(std::move(where), call_);
  now.participants = Awaiting::Participants::kOwnPace;
  if (local_collective_) now.ranks = local_collective_->awaiting().ranks;
  if (awaited_sender_) now.ranks = {*awaited_sender_};
  now.progress = steps_;
  now.stream = channel_.stream();
  now.number = channel_.calls;
  return now;
}

}  // namespace stretto::detail
