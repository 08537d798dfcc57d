#include "collectives/transfer.h"

namespace stretto::detail {

bool Transfer::run_eagerly() {
  Progress progress = Progress::kBlocked;
  const auto moves = [&] { return (progress = advance()) != Progress::kBlocked; };
  while (spin_briefly(members().runtime().crowding(), moves) && progress != Progress::kDone) {
  }
  return progress == Progress::kDone;
}

Progress Transfer::advance() {
  if (letter_.call == nullptr) letter_.call = job_->next();
  const Progress progress = mailbox_.advance(letter_);
  if (progress == Progress::kDone && job_ != nullptr) job_->next();
  return progress;
}

Error Transfer::give_up(const Error& cause) {
  Error error = GroupOperation::give_up(cause);
  mailbox_.quiesce();
  return error;
}

GroupOperation::Situation Transfer::situation() {
  const Letter letter = mailbox_.read(letter_);
  Situation now = {.where = mailbox_.where(letter),
                   .call = letter.call,
                   .any = letter.peer == kAnySource && members().size() > 1,
                   .headway = letter.moved};
  if (letter.number == 0 || letter.done) return now;
  for (int rank = 0; rank < members().size(); ++rank) {
    if (now.any ? rank != members().rank() : rank == std::max(letter.peer, 0)) {
      now.missing.push_back(rank);
    }
  }
  return now;
}

}  // namespace stretto::detail
