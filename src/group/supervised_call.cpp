#include "group/supervised_call.h"

#include <utility>

namespace stretto::detail {

Awaiting SupervisedCall::awaiting_in(std::string where, const Call* call) const {
  if (call == nullptr) return {.where = std::move(where), .status = &status_};
  return {.where = std::move(where),
          .call = group_.is_set_up() ? group_.describe(*call) : "the set-up",
          .sites = {{group_.rank(), call->site}},
          .status = &status_,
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
  const Awaiting now = awaiting();
  if (now.call.empty()) return Progress::kBlocked;
  supervisor_.check(now, seen, interest == Interest::kAwaited);
  return Progress::kBlocked;
}

}  // namespace stretto::detail
