#include "collectives/collective.h"

#include "base/errors.h"
#include "collectives/check.h"

namespace stretto::detail {

bool Collective::run_eagerly(Reached reached) {
  if (reached == Reached::kFirstPost) {
    phase_ = Phase::kData;
    choose_algorithm();
  } else {
    start();
    if (!channel_.connected()) return false;
    begin();
  }
  while (spin_briefly(members().runtime().oversubscription(), [&] { return channel_.arrived(); })) {
    if (step()) return true;
  }
  return false;
}

Progress Collective::advance() {
  if (members().failed()) members().check();
  if (phase_ == Phase::kQueued) {
    start();
    call_ = call_sequence_->next();
    if (call_ == nullptr) return Progress::kDone;
  }
  if (phase_ == Phase::kConnecting) {
    if (!channel_.connected()) return Progress::kBlocked;
    begin();
    return Progress::kMoved;
  }
  if (!channel_.arrived()) return Progress::kBlocked;
  if (!step()) return Progress::kMoved;
  call_ = nullptr;
  call_ = call_sequence_ != nullptr ? call_sequence_->next() : nullptr;
  if (call_ == nullptr) return Progress::kDone;
  begin();
  return Progress::kMoved;
}

void Collective::start() {
  members().check();
  ++channel_.calls;
  phase_ = Phase::kConnecting;
}

void Collective::begin() {
  if (call_->signature.moves_data() &&
      output_overlaps_input(*call_, channel_.rank(), channel_.size())) {
    snapshot_ = std::make_unique<Snapshot>(*call_, channel_.size());
    call_ = &snapshot_->call();
  }
  choose_algorithm();
  stage_first_round();
  channel_.post_and_record(*call_, longest_segment(*call_));
}

void Collective::choose_algorithm() {
  const Signature signature = call_->signature;
  const std::size_t count = longest_segment(*call_);
  if (!signature.moves_data()) {
    algorithm_ = &storage_.emplace<HeaderOnlyCollective>(channel_, *call_);
  } else if (!reduces(signature.op)) {
    algorithm_ = &storage_.emplace<CopyCollective>(channel_, *call_);
  } else if (input_is_per_peer(signature.op) ||
             count * size_of(signature.dtype) <= members().tuning().one_shot) {
    algorithm_ = &storage_.emplace<OneShot>(channel_, *call_);
  } else {
    algorithm_ = &storage_.emplace<TwoShot>(channel_, *call_);
  }
}

void Collective::stage_first_round() {
  phase_ = Phase::kData;
  round_ = 0;
  const std::uint64_t balance = balance_of(*call_, channel_.rank(), channel_.size());
  algorithm_->stage(0);
  Header& header = channel_.next_header();
  header.signature = call_->signature;
  header.count = longest_segment(*call_);
  header.balance = balance;
}

bool Collective::step() {
  if (phase_ == Phase::kClosing) return true;
  if (phase_ == Phase::kReportingMismatch) report_counts(channel_, *call_);
  if (round_ == 0 && !read_headers()) return false;
  if (!algorithm_->collect(round_)) {
    algorithm_->stage(++round_);
  } else if (!zero_copy_ranks_.empty()) {
    close();
  } else {
    return true;
  }
  channel_.post();
  return false;
}

// False if the call cannot go on as it began; the next round is posted then.
bool Collective::read_headers() {
  const Signature signature = call_->signature;
  const std::size_t count = longest_segment(*call_);
  bool identical = true;
  std::uint64_t balance = 0;
  std::uint32_t choices = 0;
  zero_copy_ranks_.clear();
  for (int rank = 0; rank < channel_.size(); ++rank) {
    const Header& header = channel_.header(rank);
    identical &= header.signature.word() == signature.word() &&
                 (header.count == count || counts_vary(signature.op));
    balance += header.balance;
    choices |= header.choices;
    if (header.choices != 0) zero_copy_ranks_.push_back(rank);
  }
  if (!identical) check_signatures(channel_);
  if (balance != 0) {
    phase_ = Phase::kReportingMismatch;
    stage_counts(channel_, *call_);
    channel_.post();
    return false;
  }
  if ((choices & Header::kWantsTwoShot) != 0) {
    algorithm_ = &storage_.emplace<TwoShot>(channel_, *call_);
    stage_first_round();
    channel_.post();
    return false;
  }
  return true;
}

// A rank that has failed has its tensor back, and may have changed it under its readers. It cannot
// have finished normally, because this rank has not yet posted the closing round.
void Collective::close() {
  phase_ = Phase::kClosing;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (const int rank : zero_copy_ranks_) {
    if (members()[rank].block->ended.load()) {
      throw lose_ranks(members(), situation().where, *call_, {rank});
    }
  }
}

SupervisedCall::Awaiting Collective::situation() {
  if (phase_ == Phase::kQueued) return {.where = channel_.name()};
  Awaiting now = {.where = cat(channel_.name(), ", call ", channel_.calls),
                  .call = call_,
                  .missing = channel_.missing(),
                  .all_take_part = true,
                  .headway = channel_.round()};
  if (phase_ == Phase::kConnecting && channel_.stream() != nullptr) {
    now.hint = cat(" The stream ", quote(*channel_.stream()), " has never been used by ",
                   rank_list(members().global(now.missing)), ".");
  }
  return now;
}

}  // namespace stretto::detail
