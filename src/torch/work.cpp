#include "torch/work.h"

#include <algorithm>
#include <atomic>

#include "torch/backward.h"
#include "torch/errors.h"

namespace stretto::adapter {
namespace {

// The first error among the tasks that are done.
std::exception_ptr first_error(const TaskWork::Tasks& tasks) {
  for (const auto& task : tasks) {
    if (!task->done()) continue;
    if (const auto& error = task->error()) return to_torch(*error);
  }
  return nullptr;
}

// Completes a future when the last of its tasks is done.
struct Countdown {
  void count() {
    if (--left > 0) return;
    if (const auto error = first_error(tasks)) return future->setError(error);
    future->markCompleted(std::move(value));
  }

  TaskWork::Tasks tasks;
  c10::intrusive_ptr<c10::ivalue::Future> future;
  c10::IValue value;
  std::atomic<std::size_t> left = 0;
};

c10d::WorkResult result_of(const TaskWork::Tasks& tasks) {
  for (const auto& task : tasks) {
    if (const auto& error = task->error()) {
      return error->kind() == ErrorKind::kTimeout ? c10d::WorkResult::TIMEOUT
                                                  : c10d::WorkResult::COMM_ERROR;
    }
  }
  return c10d::WorkResult::SUCCESS;
}

}  // namespace

// How and when the work has ended. A thread of the pool notes it, or a waiter that gets there
// first.
struct TaskWork::Outcome {
  void count() {
    if (--left == 0) settle();
  }
  // All tasks must be done.
  void settle() {
    if (is_settled.exchange(true)) return;
    ended = detail::Clock::now();
    future->markCompleted(static_cast<int64_t>(result_of(tasks)));
  }

  Tasks tasks;
  std::atomic<std::size_t> left = 0;
  std::atomic<bool> is_settled = false;
  detail::Clock::time_point ended;  // It may be read once the future is complete.
  c10::intrusive_ptr<c10::ivalue::Future> future =
      c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
};

std::uint64_t TaskWork::next_key() {
  static std::atomic<std::uint64_t> works = 0;
  return works.fetch_add(1, std::memory_order_relaxed) + 1;
}

std::shared_ptr<TaskWork::Outcome> TaskWork::outcome() {
  auto made = std::make_shared<Outcome>();
  made->tasks = tasks_;
  made->left = tasks_.size() + 1;
  {
    const std::scoped_lock lock(mutex_);
    if (outcome_) return outcome_;
    outcome_ = made;
  }
  guarded([&] {
    for (const auto& task : tasks_) {
      if (!task->observe([made] { made->count(); })) made->count();
    }
  });
  made->count();
  return made;
}

void TaskWork::start_timing() {
  issued_ = detail::Clock::now();
  outcome();
}

void TaskWork::on_success(std::function<void()> callback) {
  outcome()->future->addCallback([callback = std::move(callback)](c10::ivalue::Future& result) {
    if (result.value().toInt() == static_cast<int64_t>(c10d::WorkResult::SUCCESS)) callback();
  });
}

c10::intrusive_ptr<c10::ivalue::Future> TaskWork::getFutureResult() {
  // A program that holds the future awaits the call, which starts a receive's timeout. But the
  // flight recorder may take the future of every call.
  if (!has_flight_recorder_) {
    guarded([&] {
      for (const auto& task : tasks_) task->on_done([] {});
    });
  }
  return outcome()->future;
}

float TaskWork::getDuration() const {
  TORCH_CHECK(issued_, "calls are timed only after _enable_collectives_timing");
  const auto is_done = [](const auto& task) { return task->done(); };
  TORCH_CHECK(std::ranges::all_of(tasks_, is_done), "a call has a duration only once it has ended");
  outcome_->settle();
  outcome_->future->wait();
  return std::chrono::duration<float, std::milli>(outcome_->ended - *issued_).count();
}

// A callback would make a receive count as awaited, so the span of a transfer ends with its wait.
void TaskWork::set_profile(std::shared_ptr<Profile> profile) {
  profile_ = std::move(profile);
  const auto end = [profile = profile_] { profile->end_span(); };
  if (tasks_.empty() ||
      (tasks_[0]->kind() == detail::TaskKind::kCollective && !tasks_[0]->on_done(end)))
    end();
}

bool TaskWork::isCompleted() {
  return std::ranges::all_of(tasks_, [](const auto& task) { return task->poll(); });
}

std::exception_ptr TaskWork::exception() const { return first_error(tasks_); }

int TaskWork::sourceRank() const {
  TORCH_CHECK(tasks_.size() == 1 && tasks_[0]->done() && tasks_[0]->source() >= 0,
              "only a receive that has completed has a source rank");
  return tasks_[0]->source();
}

bool TaskWork::wait(std::chrono::milliseconds timeout) {
  const auto wait_for_tasks = [&] {
    const detail::Duration limit = detail::limit_from(timeout);
    if (limit == detail::kForever || tasks_.size() == 1) {
      for (const auto& task : tasks_) task->wait(limit);
      return;
    }
    // The tasks share the limit.
    const auto end = detail::Clock::now() + limit;
    for (const auto& task : tasks_) {
      task->wait(
          std::max<detail::Duration>(end - detail::Clock::now(), std::chrono::milliseconds(1)));
    }
  };
  guarded([&] {
    if (!profile_) return wait_for_tasks();
    profile_->around_wait(wait_for_tasks);
    profile_->end_span();
  });
  std::unique_lock lock(mutex_);
  const auto future = future_;
  const auto observed = outcome_;
  lock.unlock();
  if (observed) observed->settle();
  if (future) future->wait();
  synchronize();
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> TaskWork::getFuture() {
  // Made before the lock is taken, because copying a tensor may need the GIL.
  const auto countdown = std::make_shared<Countdown>();
  countdown->tasks = tasks_;
  countdown->future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  countdown->value = outputs_;
  countdown->left = tasks_.size() + 1;
  {
    const std::scoped_lock lock(mutex_);
    if (future_) return future_;
    future_ = countdown->future;
  }
  // DDP's hooks attach their callbacks at once. Other code may make further calls first, and those
  // must stay ahead of the callbacks' calls, as they do on Gloo.
  const bool in_backward = current_backward() >= 0;
  guarded([&] {
    for (const auto& task : tasks_) {
      if (!task->on_done([countdown] { countdown->count(); }, in_backward)) countdown->count();
    }
  });
  if (in_backward) {
    const auto note_waits = [tasks = tasks_] {
      for (const auto& task : tasks) task->note_wait();
    };
    expect_wait_at_end_of_backward(
        {detail::WaitingThreads::Calls::kOwn, note_waits,
         [tasks = tasks_] { return !std::ranges::all_of(tasks, &detail::Task::done); }});
  }
  countdown->count();
  return countdown->future;
}

}  // namespace stretto::adapter
