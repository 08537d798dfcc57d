#include "p2p/send_recv.h"

#include <vector>

#include "base/numbers.h"
#include "sched/backoff.h"

namespace stretto::detail {

bool SendRecv::run_eagerly() {
  Progress progress = Progress::kBlocked;
  const auto moves = [&] {
    progress = advance();
    return progress != Progress::kBlocked;
  };
  while (spin_briefly(matcher_.runtime().oversubscription(), moves)) {
    if (progress == Progress::kDone) return true;
  }
  return false;
}

Progress SendRecv::advance() {
  if (request_.call == nullptr) request_.call = calls_->next_with_site();
  const Progress progress = matcher_.advance(request_);
  // This last call of `next` lets the sequence unpack its output.
  if (progress == Progress::kDone && calls_ != nullptr) calls_->next();
  return progress;
}

Error SendRecv::give_up(const Error& cause) {
  Error error = SupervisedCall::give_up(cause);
  matcher_.stop();
  return error;
}

Awaiting SendRecv::awaiting() {
  const P2pRequest request = matcher_.read(request_);
  const bool is_running = request.number != 0 && !request.done;
  Awaiting now = awaiting_in(matcher_.where(request), is_running ? request.call : nullptr);
  if (!is_running) return now;
  now.progress = request.moved;
  now.any = request.peer == kAnySource && group().size() > 1;
  if (now.any) {
    now.ranks = iota(group().size());
    std::erase(now.ranks, group().rank());
  } else {
    // In a group of one, a receive from any source awaits this rank itself.
    now.ranks = {request.peer == kAnySource ? 0 : request.peer};
  }
  return now;
}

}  // namespace stretto::detail
