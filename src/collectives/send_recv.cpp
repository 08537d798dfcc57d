#include "collectives/send_recv.h"

namespace stretto::detail {

bool SendRecv::run_eagerly() {
  Progress progress = Progress::kBlocked;
  const auto moves = [&] { return (progress = advance()) != Progress::kBlocked; };
  while (spin_briefly(members().runtime().oversubscription(), moves) &&
         progress != Progress::kDone) {
  }
  return progress == Progress::kDone;
}

Progress SendRecv::advance() {
  if (request_.call == nullptr) request_.call = call_sequence_->next();
  const Progress progress = matcher_.advance(request_);
  if (progress == Progress::kDone && call_sequence_ != nullptr) call_sequence_->next();
  return progress;
}

Error SendRecv::give_up(const Error& cause) {
  Error error = SupervisedCall::give_up(cause);
  matcher_.quiesce();
  return error;
}

SupervisedCall::Awaiting SendRecv::situation() {
  const P2pRequest request = matcher_.read(request_);
  Awaiting now = {.where = matcher_.where(request),
                  .call = request.call,
                  .any = request.peer == kAnySource && members().size() > 1,
                  .headway = request.moved};
  if (request.number == 0 || request.done) return now;
  for (int rank = 0; rank < members().size(); ++rank) {
    if (now.any ? rank != members().rank() : rank == std::max(request.peer, 0)) {
      now.missing.push_back(rank);
    }
  }
  return now;
}

}  // namespace stretto::detail
