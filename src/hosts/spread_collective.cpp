#include "hosts/spread_collective.h"

#include "base/errors.h"
#include "collectives/route.h"

namespace stretto::detail {

Routine SpreadCollective::run() {
  group.members.check();
  if (group.set_up) ++own_line_.calls;
  started_ = true;
  while ((call_ = job_.next()) != nullptr) {
    ++own_line_.parts;
    if (group.set_up) {
      group.runtime.record().start_after_fence(*call_, group.global(call_->signature),
                                               longest_piece(*call_), own_line_.calls.load(),
                                               own_line_.label);
    }
    if (call_->signature.moves_data() && output_overlaps_input(*call_, group.rank, group.size))
      call_ = &snapshot_.emplace(*call_, group.size).call();
    opened_ = finished_ = false;
    if (digester().may_finish()) co_await open();
    if (!finished_ && call_->signature.moves_data()) {
      Routine rest = counts_vary(call_->signature.op) ? deal(*this) : relay(*this);
      co_await rest;
    }
    co_await open();
    co_await until_unsent(0);
  }
}

Routine SpreadCollective::open() {
  if (!std::exchange(opened_, true)) co_await open_call(*this, finished_);
}

Pause SpreadCollective::locally(const Call& call) {
  local_.emplace(*line_->local, local_job_.emplace(call, group.members.size(), nullptr));
  return until(kNobodyInParticular, [this] {
    const Progress progress = local_->advance();
    if (progress == Progress::kDone) local_.reset();
    return progress;
  });
}

void SpreadCollective::wake_on_change(Sleepers who) {
  if (local_) return local_->wake_on_change(who);
  group.network.wake_on_change(who);
}

std::string SpreadCollective::where() const {
  const std::string name = line_->local->name();
  return !group.set_up ? name + ", set-up"
         : started_    ? cat(name, ", call ", line_->calls.load())
                       : name;
}

std::vector<int> SpreadCollective::missing() const {
  if (!local_) return SpreadOperation::missing();
  std::vector<int> ranks = line_->local->missing();
  for (int& rank : ranks) rank = group.layout.members(group.host)[rank];
  return ranks;
}

// Only waits within this host can be part of a cycle that it sees.
Stall SpreadCollective::stall() {
  Stall stall = local_ ? local_->stall() : Stall{.computing = true};
  if (call_ != nullptr) stall.call = cat(where(), ": ", describe_call());
  return stall;
}

void SpreadCollective::fail_with_mismatch(const std::string& text) {
  throw group.fail({ErrorKind::kMismatch, cat(where(), ": ", text)});
}

}  // namespace stretto::detail
