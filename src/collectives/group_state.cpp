#include "collectives/group_state.h"

#include <algorithm>

#include "base/errors.h"

namespace stretto::detail {
namespace {

Tuning tuning_for(const std::vector<Member>& members) {
  std::vector<RankResources> resources;
  resources.reserve(members.size());
  for (const Member& member : members) resources.push_back(member.block->resources);
  return Tuning::derive(resources);
}

}  // namespace

GroupState::GroupState(const Setup& setup, const Settings& settings)
    : runtime_(*setup.runtime),
      rank_(setup.rank),
      size_(setup.size),
      met_(meet_group(setup, settings)),
      own_(*met_.members[rank_].block),
      tuning_(setup.tuning != nullptr ? *setup.tuning : tuning_for(met_.members)),
      kernels_(setup.options.parallel, tuning_.cores, tuning_.grain),
      global_ranks_(setup.global_ranks),
      name_(setup.options.name),
      timeout_override_(settings.timeout),
      timeout_(limit_from(setup.options.timeout)),
      unread_(setup.silent ? std::make_unique<UnreadRecord>() : nullptr),
      ranges_{met_.block} {
  for (const Member& member : met_.members) loose_dtypes_ |= member.block->loose_dtypes;
  runtime_.count_group(tuning_.oversubscription, 1);
}

GroupState::~GroupState() {
  close();
  runtime_.count_group(tuning_.oversubscription, -1);
  for (const Member& member : met_.members) member.block->slot(rank_).released.store(true);
  runtime_.retire(std::move(ranges_), [own = &own_, members = std::move(met_.members)] {
    for (int rank = 0; rank < std::ssize(members); ++rank) {
      const bool dead = members[rank].process->header().liveness.dead();
      if (!dead && !own->slot(rank).released.load()) return false;
    }
    own->nonce.store(0);
    return true;
  });
}

Offset GroupState::allocate(std::size_t bytes, std::size_t committed_bytes) {
  const Range range = runtime_.endpoint().arena().allocate(bytes, committed_bytes);
  const std::scoped_lock lock(mutex_);
  ranges_.push_back(range);
  return range.offset;
}

std::vector<int> GroupState::global(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = global(rank);
  return ranks;
}

std::optional<Error> GroupState::cause_at(int rank) const {
  const auto cause = met_.members[rank].block->cause.read();
  if (!cause) return std::nullopt;
  return Error(static_cast<ErrorKind>(cause->kind), std::string(cause->message.view()));
}

std::optional<Error> GroupState::alarm() {
  const std::scoped_lock lock(mutex_);
  if (first_cause_ || !error_pending()) return first_cause_;
  return remote_cause_ ? remote_cause_ : cause_at(own_.alarm.load() - 1);
}

void GroupState::alert(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  if (int quiet = 0; !own_.alarm.compare_exchange_strong(quiet, rank_ + 1)) return;
  remote_cause_ = cause;
  runtime_.scheduler().on_failure();
}

void GroupState::throw_first_cause() {
  throw fail(alarm().value_or(Error(ErrorKind::kAborted, cat("group ", quote(name_), " failed"))));
}

Error GroupState::fail(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  if (first_cause_) return *first_cause_;
  own_.cause.write({static_cast<std::uint64_t>(cause.kind()), {cause.what()}});
  runtime_.set_last_error(cause.what());
  for (const Member& member : met_.members) {
    int quiet = 0;
    member.block->alarm.compare_exchange_strong(quiet, rank_ + 1);
  }
  end(cause);
  return cause;
}

void GroupState::close() {
  const std::scoped_lock lock(mutex_);
  if (first_cause_) return;
  own_.alarm.store(rank_ + 1);
  end(Error(ErrorKind::kAborted, cat("group ", quote(name_), " has been destroyed")));
}

void GroupState::end(const Error& cause) {
  first_cause_ = cause;
  own_.ended.store(true);
  runtime_.scheduler().on_failure();
}

}  // namespace stretto::detail
