#include "sched/thread_check.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/system.h"
#include "sched/runtime.h"

namespace stretto::detail {
namespace {

constexpr Duration kExaminationInterval = std::chrono::milliseconds(100);

ThreadExamination examine(Runtime& runtime, const WaitingThreads& waiting) noexcept try {
  // Apart from this examination, the pool runs callbacks and host work, which may make calls.
  const bool pool_is_busy = runtime.scheduler().pool().jobs() > 1;
  ThreadExamination found = runtime.hooks().examine_threads(waiting);
  if (pool_is_busy) found.state = std::min(found.state, ThreadState::kUnclear);
  return found;
} catch (const std::exception&) {
  return {ThreadState::kUnclear};
}

}  // namespace

ThreadExamination LanguageHooks::examine_threads(const WaitingThreads& waiting) {
  if (waiting.without_limit.empty() && !waiting.any_with_limit) return {ThreadState::kRunning};
  const bool all_wait = program_threads() <= std::ssize(waiting.without_limit);
  return {all_wait ? ThreadState::kBlocked : ThreadState::kUnclear};
}

void ThreadCheck::take(const ThreadExamination& found) {
  const ThreadExamination before = std::exchange(previous_, found);
  if (found.state != ThreadState::kBlocked) {
    latest_ = found.state;
  } else if (before.state == ThreadState::kBlocked) {
    const bool have_slept = before.time_of_sleepers == found.time_of_sleepers;
    latest_ = have_slept ? ThreadState::kBlocked : ThreadState::kUnclear;
  }
}

ThreadState ThreadCheck::update(const WaitingThreads& waiting) {
  const auto now = Clock::now();
  if (running_.valid()) {
    if (running_.wait_for(Duration(0)) != std::future_status::ready) return latest_;
    const ThreadExamination found = running_.get();
    if (!std::exchange(is_outdated_, false)) {
      take(found);
      next_start_ = now + kExaminationInterval;
    }
  }
  if (now < next_start_) return latest_;
  const auto result = std::make_shared<std::promise<ThreadExamination>>();
  running_ = result->get_future();
  runtime_.scheduler().pool().submit(
      [&runtime = runtime_, waiting, result] { result->set_value(examine(runtime, waiting)); });
  return latest_;
}

void ThreadCheck::reset() {
  is_outdated_ = running_.valid();
  previous_ = {};
  latest_ = ThreadState::kRunning;
}

}  // namespace stretto::detail
