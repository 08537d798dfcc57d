#include "group/supervised_call.h"

#include <utility>

#include "base/text.h"

namespace stretto::detail {

Awaiting SupervisedCall::awaiting_in(std::string where, const Call* call) const {
  if (call == nullptr) return {.where = std::move(where)};
  return {.where = std::move(where),
          .call = group_.is_set_up() ? group_.describe(*call) : "the set-up",
          .only_deaths = call->only_deaths,
          .timeout = call->timeout};
}

Progress SupervisedCall::inspect(Interest interest) {
  const Supervisor::Observation seen = supervisor_.observe();
  if (const Progress progress = advance(); progress != Progress::kBlocked) return progress;
  if (seen.error_pending) group_.throw_if_error();
  if (interest == Interest::kNone || (interest == Interest::kPolled && seen.gone.empty())) {
    supervisor_.restart();
    return Progress::kBlocked;
  }
  Awaiting now = awaiting();
  if (now.call.empty()) return Progress::kBlocked;
  now.suspected_cycle = status_.suspected_cycle();
  supervisor_.check(now, seen, interest == Interest::kAwaited);
  return Progress::kBlocked;
}

BlockedOn SupervisedCall::blocked_on() {
  Awaiting now = awaiting();
  if (now.any) {
    std::erase_if(now.ranks, [&](int rank) { return group_.state_of(rank) != PeerState::kActive; });
  }
  if (now.call.empty() || now.ranks.empty()) return {.computing = true};
  // A call with a short timeout of its own, such as a monitored barrier, is no part of a deadlock:
  // it ends by itself, and the program may go on.
  if (now.timeout != Duration(0) && now.timeout < group_.timeout()) return {.computing = true};
  BlockedCall blocked = {.rank = group_.global(group_.rank()), .any = now.any};
  for (const int rank : now.ranks) blocked.awaited.push_back(group_.process_id(rank));
  blocked.text =
      cat(now.where, ": ", now.call, ", for ", now.any && now.ranks.size() > 1 ? "any of " : "",
          rank_list(group_.global(now.ranks)));
  return {.peers = std::move(blocked)};
}

}  // namespace stretto::detail
