#include "coll/shm/collective.h"

#include <algorithm>
#include <atomic>

#include "call/check.h"
#include "coll/shm/piggyback.h"
#include "sched/backoff.h"

namespace stretto::detail {

bool Collective::run_eagerly(Reached reached) {
  if (reached == Reached::kFirstPost) {
    phase_ = Phase::kData;
    choose_algorithm();
  } else {
    start();
    if (!channel_.connected()) return false;
    if (begin_or_finish() == Progress::kDone) return true;
  }
  while (spin_briefly(channel_.transport().runtime().oversubscription(),
                      [&] { return channel_.arrived(); })) {
    if (step()) return true;
    if (phase_ == Phase::kSourceLost) break;
  }
  return false;
}

Progress Collective::advance() {
  if (group().has_ended()) group().throw_if_error();
  if (phase_ == Phase::kQueued) {
    start();
    take_next_call();
    if (call_ == nullptr) return Progress::kDone;
  }
  if (phase_ == Phase::kConnecting) {
    if (!channel_.connected()) return Progress::kBlocked;
    return begin_or_finish();
  }
  if (phase_ == Phase::kSourceLost || !channel_.arrived()) return Progress::kBlocked;
  call_->check_buffers();
  if (!step()) return Progress::kMoved;
  take_next_call();
  return begin_or_finish();
}

void Collective::take_next_call() {
  call_ = nullptr;  // The finished call must not be described if `next` throws.
  if (calls_ != nullptr) call_ = calls_->next_with_site();
}

// Begins the first of the remaining calls that needs a round.
Progress Collective::begin_or_finish() {
  if (call_ != nullptr) call_->check_buffers();
  while (call_ != nullptr && finish_if_piggybacked(channel_, *call_)) take_next_call();
  if (call_ == nullptr) return Progress::kDone;
  begin();
  return Progress::kMoved;
}

// When ranks share CPUs, a peer cannot arrive until this rank has given its CPU away.
bool Collective::spin_if_small() {
  constexpr Oversubscription kNone = Oversubscription::kNone;
  return phase_ == Phase::kData && channel_.transport().runtime().oversubscription() == kNone &&
         longest_segment_bytes(*call_) <= channel_.small_bytes &&
         spin_briefly(kNone, [&] { return channel_.arrived(); });
}

void Collective::start() {
  group().throw_if_error();
  if (channel_.serves_whole_calls) ++channel_.calls;
  phase_ = Phase::kConnecting;
}

void Collective::begin() {
  const Call& call = *call_;
  if (output_overlaps_input(*call_, channel_.rank(), channel_.size())) {
    snapshot_ = std::make_unique<Snapshot>(*call_, channel_.size());
    call_ = &snapshot_->call();
  }
  choose_algorithm();
  stage_first_round();
  if (calls_ != nullptr && channel_.serves_whole_calls) {
    offer_piggyback(channel_, call, *calls_, *this);
  }
  channel_.post_first_round(*call_, longest_segment(*call_));
}

void Collective::choose_algorithm() {
  const Signature signature = call_->signature;
  const std::size_t bytes = longest_segment_bytes(*call_);
  // Two-shot would only add traffic where at most one rank sends.
  const bool has_one_sender = channel_.size() <= (signature.op == Op::kReduce ? 2 : 1);
  if (CrossMemoryCopy::suits(channel_, *call_)) {
    algorithm_ = &storage_.emplace<CrossMemoryCopy>(channel_, *call_);
  } else if (!reduces(signature.op)) {
    algorithm_ = &storage_.emplace<CopyCollective>(channel_, *call_);
  } else if (input_is_per_peer(signature.op) || has_one_sender ||
             bytes <= channel_.tuning().one_shot) {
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
  header.set(call_->site, algorithm_->choices());
  header.signature = call_->signature;
  header.count = longest_segment(*call_);
  header.balance = balance;
}

// All ranks must restart in the same round.
template <class Other>
void Collective::restart_with() {
  algorithm_ = &storage_.emplace<Other>(channel_, *call_);
  stage_first_round();
  channel_.post();
}

bool Collective::step() {
  if (phase_ == Phase::kClosing) return true;
  if (phase_ == Phase::kReportingMismatch) report_counts();
  if (round_ == 0 && !read_headers()) return false;
  const auto* const cross_memory = std::get_if<CrossMemoryCopy>(&storage_);
  if (cross_memory != nullptr && round_ > 0 && cross_memory->any_read_has_failed()) {
    channel_.cross_memory_has_failed = true;
    restart_with<CopyCollective>();
    return false;
  }
  if (!algorithm_->collect(round_)) {
    algorithm_->stage(++round_);
  } else if (zero_copy_ranks_.empty()) {
    return true;
  } else if (zero_copy_sources_are_intact()) {
    phase_ = Phase::kClosing;
  } else {
    phase_ = Phase::kSourceLost;
    return false;
  }
  channel_.post();
  return false;
}

// Checks the first round's headers. Returns false, having posted another round, if the call cannot
// go on as it began.
bool Collective::read_headers() {
  const Signature signature = call_->signature;
  const std::size_t count = longest_segment(*call_);
  bool identical = true;
  bool same_lines = true;
  std::uint64_t balance = 0;
  std::uint32_t choices = 0;
  std::uint32_t common_choices = ~0U;
  zero_copy_ranks_.clear();
  for (int rank = 0; rank < channel_.size(); ++rank) {
    const Header& header = channel_.header(rank);
    identical &= header.signature.word() == signature.word() &&
                 (header.count == count || counts_vary(signature.op));
    same_lines &= header.site().line() == call_->site.line();
    balance += header.balance;
    choices |= header.choices();
    common_choices &= header.choices();
    if (header.choices() != 0) zero_copy_ranks_.push_back(rank);
  }
  if (!identical) check_signatures();
  if (balance != 0) {
    phase_ = Phase::kReportingMismatch;
    stage_counts();
    channel_.post();
    return false;
  }
  if (!same_lines && group().is_set_up()) channel_.note_different_lines();
  if ((choices & Header::kWantsTwoShot) != 0) {
    restart_with<TwoShot>();
    return false;
  }
  if (!reduces(signature.op) && ((choices ^ common_choices) & Header::kCrossMemoryInput) != 0) {
    restart_with<CopyCollective>();
    return false;
  }
  agree_on_piggyback(channel_);
  return true;
}

// For headers that are not identical, which loose dtypes may allow.
void Collective::check_signatures() const {
  std::vector<SignatureAndCount> calls(channel_.size());
  for (int rank = 0; rank < channel_.size(); ++rank) {
    calls[rank] = {channel_.header(rank).signature, channel_.header(rank).count};
  }
  const auto mismatch = compare_signatures(calls, group().global_ranks(), group().loose_dtypes());
  if (mismatch) throw channel_.fail_with(*mismatch);
}

void Collective::stage_counts() {
  channel_.next_header().set(call_->site, /*choices=*/0);
  std::byte* const buffer = channel_.next_buffer(channel_.size() * sizeof(Counts));
  std::ranges::copy(counts_of(*call_, channel_.rank(), channel_.size()),
                    reinterpret_cast<Counts*>(buffer));
}

void Collective::report_counts() const {
  // In a group of two, the peer may be overwriting this rank's buffer.
  const std::vector<Counts> own = counts_of(*call_, channel_.rank(), channel_.size());
  const auto counts = [&](int rank) {
    if (rank == channel_.rank()) return own.data();
    return reinterpret_cast<const Counts*>(channel_.buffer(rank));
  };
  const auto mismatch = compare_counts(call_->signature.op, group().global_ranks(), counts);
  throw channel_.fail_with(mismatch.value_or(Mismatch{{}, "the sizes disagree"}));
}

// A rank that has given up has its buffer back, and may have changed it while this one was reading.
// It cannot have finished normally, because this rank has not yet posted the closing round.
bool Collective::zero_copy_sources_are_intact() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  std::erase_if(zero_copy_ranks_, [&](int rank) {
    return channel_.peer(rank).block->state.load() == PeerState::kActive;
  });
  return zero_copy_ranks_.empty();
}

Awaiting Collective::awaiting() {
  if (phase_ == Phase::kQueued) return {.where = group().label(channel_.stream())};
  Awaiting now = awaiting_in(channel_.where(), call_);
  now.participants = Awaiting::Participants::kLockstep;
  now.ranks = channel_.missing();
  now.progress = channel_.rounds();
  now.stream = channel_.stream();
  if (phase_ == Phase::kData && round_ == 0) now.sites.merge(channel_.posted_sites());
  if (phase_ == Phase::kSourceLost) {
    for (const int rank : zero_copy_ranks_) now.ranks.push_back(group().local_ranks()[rank]);
  }
  // The round has arrived since the last poll, so the call is not blocked after all.
  if (now.ranks.empty()) now.call.clear();
  return now;
}

}  // namespace stretto::detail
