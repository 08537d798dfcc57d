#include "status/peer_process.h"

#include <algorithm>
#include <thread>

#include "base/stopwatch.h"
#include "status/status_page.h"

namespace stretto::detail {

PendingAnswer PeerProcess::ask(Topic topic, std::string_view argument) const {
  try {
    const std::string question = question_on(topic, argument);
    if (on_host_) return ask_process(on_host_->header().address(), question);
    if (const auto network = network_.lock()) return network->ask(remote_key_.second, question);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // Without descriptors or memory, the question is answered like one to an unreachable process.
  }
  return [] { return std::optional<std::string>(""); };
}

ExitState PeerProcess::exit_state() const {
  if (on_host_) return on_host_->exit_state();
  const auto network = network_.lock();
  return network ? network->exit_state_of(remote_key_.second) : ExitState::kRunning;
}

std::string PeerProcess::exception() const {
  if (on_host_) return read_exception(*on_host_);
  const auto network = network_.lock();
  return network ? network->exception_of(remote_key_.second) : "";
}

std::map<int, std::string> Survey::ask(const std::map<int, PeerProcess>& processes, Topic topic,
                                       std::string_view argument, Duration limit) {
  std::erase_if(overdue_, [](const auto& entry) { return entry.second().has_value(); });
  std::map<int, PendingAnswer> pending;
  for (const auto& [key, process] : processes) {
    if (!overdue_.contains(key) && process.exit_state() == ExitState::kRunning) {
      pending[key] = process.ask(topic, argument);
    }
  }
  std::map<int, std::string> answers;
  Duration pause = std::chrono::microseconds(500);
  for (Stopwatch waited; !pending.empty() && waited.elapsed() < limit;) {
    std::this_thread::sleep_for(std::exchange(pause, std::min(2 * pause, kTick)));
    std::erase_if(pending, [&](const auto& entry) {
      const bool is_gone = processes.at(entry.first).exit_state() != ExitState::kRunning;
      std::optional<std::string> answer = entry.second();
      if (answer && !answer->empty()) answers[entry.first] = std::move(*answer);
      return answer || is_gone;
    });
  }
  overdue_.merge(pending);
  return answers;
}

}  // namespace stretto::detail
