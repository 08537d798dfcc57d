#include "group/group_state.h"

#include <set>

#include "base/text.h"
#include "call/route.h"

namespace stretto::detail {

GroupState::GroupState(int rank, std::vector<int> global_ranks, GroupOptions options,
                       const Settings& settings)
    : rank_(rank),
      global_ranks_(std::move(global_ranks)),
      options_(std::move(options)),
      name_(options_.name),
      topology_(std::vector<HostIdentity>(global_ranks_.size())),
      timeout_override_(settings.timeout),
      timeout_(limit_from(options_.timeout)) {}

void GroupState::finish_set_up(std::uint64_t id, bool loose_dtypes) {
  id_ = id;
  loose_dtypes_ = loose_dtypes;
  is_set_up_ = true;
}

std::vector<int> GroupState::global(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = global(rank);
  return ranks;
}

std::vector<int> GroupState::in_group(const std::vector<int>& global_ranks) const {
  const std::set<int> wanted(global_ranks.begin(), global_ranks.end());
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (wanted.contains(global(rank))) ranks.push_back(rank);
  }
  return ranks;
}

std::string GroupState::label(StreamId stream) const {
  const std::string group = cat("group ", quote(name_));
  return stream != nullptr ? cat(group, ", stream ", quote(*stream)) : group;
}

record::Label GroupState::record_label(StreamId stream) const {
  return {quote(stream != nullptr ? cat(name_, "/", *stream) : name_)};
}

std::string GroupState::describe(const Call& call) const {
  return detail::describe(global(call.signature), longest_segment(call), call.tag);
}

std::string GroupState::describe_host(int host) const {
  return cat("host ", quote(topology_.name_of(host)), " (",
             rank_list(global(topology_.members(host))), ")");
}

std::optional<Failure> GroupState::first_failure() {
  if (accepted_) return accepted_;
  if (remote_) return remote_;
  return error_pending() ? failure_of(error_flag_->load() - 1) : std::nullopt;
}

std::optional<Failure> GroupState::peek_failure() {
  const std::scoped_lock lock(mutex_);
  std::optional<Failure> failure = first_failure();
  if (failure) failure->global_ranks = global(failure->ranks);
  return failure;
}

void GroupState::throw_first_failure() { throw fail({.text = label() + " failed"}); }

void GroupState::end(Failure failure) {
  failure.global_ranks = global(failure.ranks);
  accepted_ = std::move(failure);
  error_flag_->store(rank_ + 1);
  ended_.store(true);
}

void GroupState::accept(const Failure& failure) {
  end(failure);
  for (PeerMonitor* monitor : monitors_) monitor->announce_failure(failure);
}

Error GroupState::fail(Failure failure) {
  const std::scoped_lock lock(mutex_);
  if (!accepted_) accept(first_failure().value_or(std::move(failure)));
  return accepted_->error();  // NOLINT(bugprone-unchecked-optional-access): `accept` sets it.
}

void GroupState::set_remote_failure(Failure failure) {
  const std::scoped_lock lock(mutex_);
  int no_error = 0;
  if (error_flag_->compare_exchange_strong(no_error, rank_ + 1)) remote_ = std::move(failure);
}

void GroupState::close() {
  const std::scoped_lock lock(mutex_);
  if (closed_.exchange(true)) return;
  // A pending failure is passed on, or peers that have not heard of it would blame this rank.
  if (const auto pending = accepted_ ? std::nullopt : first_failure()) accept(*pending);
  if (!accepted_) end({.ranks = {rank_}, .text = label() + " has been destroyed"});
  for (PeerMonitor* monitor : monitors_) monitor->announce_close();
}

PeerState GroupState::state_of(int rank) const {
  for (PeerMonitor* monitor : monitors_) {
    if (const PeerState state = monitor->state_of(rank); state != PeerState::kActive) return state;
  }
  return PeerState::kActive;
}

std::optional<Failure> GroupState::failure_of(int rank) const {
  for (PeerMonitor* monitor : monitors_) {
    if (auto failure = monitor->failure_of(rank)) return failure;
  }
  return std::nullopt;
}

std::future<PeerStatus> GroupState::ask(int rank, std::string_view stream) const {
  for (PeerMonitor* monitor : monitors_) {
    if (auto reply = monitor->ask(rank, stream); reply.valid()) return reply;
  }
  return {};
}

PeerProcess GroupState::process_of(int rank) const {
  for (PeerMonitor* monitor : monitors_) {
    if (PeerProcess process = monitor->process_of(rank); process.is_reachable()) return process;
  }
  return {};
}

std::optional<Error> GroupState::reason_to_give_up() const {
  for (PeerMonitor* monitor : monitors_) {
    if (auto reason = monitor->reason_to_give_up()) return reason;
  }
  return std::nullopt;
}

}  // namespace stretto::detail
