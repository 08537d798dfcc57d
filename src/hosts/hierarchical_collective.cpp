#include "hosts/hierarchical_collective.h"

#include "base/errors.h"
#include "call/route.h"

namespace stretto::detail {

Coroutine HierarchicalCollective::run() {
  group.members.check();
  if (group.set_up) ++own_line_.calls;
  started_ = true;
  while ((call_ = call_sequence_.next()) != nullptr) {
    ++own_line_.parts;
    if (group.set_up) {
      group.runtime.record().start_after_fence(*call_, group.global(call_->signature),
                                               longest_segment(*call_), own_line_.calls.load(),
                                               own_line_.label);
    }
    if (call_->signature.moves_data() && output_overlaps_input(*call_, group.rank, group.size))
      call_ = &snapshot_.emplace(*call_, group.size).call();
    checked_ = finished_ = false;
    if (summarizer().may_finish()) co_await ensure_checked();
    if (!finished_ && call_->signature.moves_data()) {
      Coroutine rest =
          counts_vary(call_->signature.op) ? all_to_all(*this) : chunked_pipeline(*this);
      co_await rest;
    }
    co_await ensure_checked();
    co_await until_unsent(0);
  }
}

Coroutine HierarchicalCollective::ensure_checked() {
  if (!std::exchange(checked_, true)) co_await handshake(*this, finished_);
}

Suspend HierarchicalCollective::on_host(const Call& call) {
  local_.emplace(*line_->local, local_call_sequence_.emplace(call, group.members.size(), nullptr));
  return until(kNobodyInParticular, [this] {
    const Progress progress = local_->advance();
    if (progress == Progress::kDone) local_.reset();
    return progress;
  });
}

void HierarchicalCollective::wake_on_change(Sleepers who) {
  if (local_) return local_->wake_on_change(who);
  group.network.wake_on_change(who);
}

std::string HierarchicalCollective::where() const {
  const std::string name = line_->local->name();
  return !group.set_up ? name + ", set-up"
         : started_    ? cat(name, ", call ", line_->calls.load())
                       : name;
}

std::vector<int> HierarchicalCollective::missing() const {
  if (!local_) return MultiHostCall::missing();
  std::vector<int> ranks = line_->local->missing();
  for (int& rank : ranks) rank = group.topology.members(group.host)[rank];
  return ranks;
}

// Only waits within this host can be part of a cycle that it sees.
BlockedOn HierarchicalCollective::blocked_on() {
  BlockedOn blocked_on = local_ ? local_->blocked_on() : BlockedOn{.computing = true};
  if (call_ != nullptr) blocked_on.call = cat(where(), ": ", describe_call());
  return blocked_on;
}

void HierarchicalCollective::fail_with_mismatch(const std::string& text) {
  throw group.fail({ErrorKind::kMismatch, cat(where(), ": ", text)});
}

}  // namespace stretto::detail
