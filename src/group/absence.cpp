#include "group/absence.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "base/wire.h"
#include "status/process_report.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kMaxAskedForStacks = 16;

bool is_outstanding(const std::future<PeerStatus>& reply) {
  return reply.valid() && reply.wait_for(Duration(0)) != std::future_status::ready;
}

}  // namespace

Duration warning_time(Duration timeout) {
  return timeout == kForever ? kForever : std::min<Duration>(timeout / 3, std::chrono::minutes(1));
}

AbsenceInquiry::AbsenceInquiry(const GroupState& group, const Awaiting& awaiting, Duration timeout)
    : group_(group), reply_limit_(std::clamp<Duration>(timeout / 4, 8 * kTick, kClosingGrace)) {
  std::vector<int> asked = awaiting.ranks;
  if (awaiting.participants == Awaiting::Participants::kOwnPace) {
    number_ = awaiting.number;
    asked = iota(group.size());
    std::erase(asked, group.rank());
  }
  for (const int rank : asked) statuses_[rank] = group.ask(rank, name_of(awaiting.stream));
}

bool AbsenceInquiry::have_statuses_come() {
  const auto is_awaited = [](const auto& entry) { return is_outstanding(entry.second); };
  return since_asking_.elapsed() >= reply_limit_ || std::ranges::none_of(statuses_, is_awaited);
}

void AbsenceInquiry::take_statuses() {
  Absence& absence = absence_.emplace();
  for (auto& [rank, reply] : statuses_) {
    if (is_outstanding(reply)) {
      if (group_.state_of(rank) == PeerState::kActive) absence.ranks[rank] = std::nullopt;
      continue;
    }
    PeerStatus status = reply.valid() ? reply.get() : PeerStatus();
    if (!number_ || !status.joined || status.calls < *number_) {
      absence.ranks[rank] = std::move(status);
    } else if (status.calls == *number_) {
      absence.present[group_.global(rank)] = status.site;
    }
  }
}

void AbsenceInquiry::ask_for_stacks() {
  since_asking_ = Stopwatch();
  for (const auto& [rank, status] :
       absence_->ranks) {  // NOLINT(bugprone-unchecked-optional-access)
    const PeerProcess process = group_.process_of(rank);
    const bool can_answer = status && process.exit_state() == ExitState::kRunning &&
                            !(process.on_host() && process.on_host()->stopped());
    if (can_answer && reports_.size() < kMaxAskedForStacks) {
      reports_[group_.global(rank)] = process.ask(Topic::kReport);
    }
  }
}

std::optional<Absence> AbsenceInquiry::poll() {
  if (!absence_) {
    if (!have_statuses_come()) return std::nullopt;
    take_statuses();
    ask_for_stacks();
  }
  std::erase_if(reports_, [&](const auto& entry) {
    const std::optional<std::string> answer = entry.second();
    if (answer && !answer->empty()) {
      absence_->stacks[entry.first] = wire::decode<ProcessReport>(*answer).stacks;
    }
    return answer.has_value();
  });
  if (!reports_.empty() && since_asking_.elapsed() < reply_limit_) return std::nullopt;
  return std::move(absence_);
}

}  // namespace stretto::detail
