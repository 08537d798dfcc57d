#include "torch/work.h"

#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <atomic>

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

}  // namespace

// A callback would make a receive count as awaited, so the span of a transfer ends with its wait.
void TaskWork::set_profile(std::shared_ptr<Profile> profile) {
  profile_ = std::move(profile);
  const auto end = [profile = profile_] { profile->end_span(); };
  if (tasks_.empty() ||
      (tasks_[0]->kind() == detail::TaskKind::kCollective && !tasks_[0]->on_done(end)))
    end();
}

bool TaskWork::isCompleted() {
  return std::ranges::all_of(tasks_, [](const auto& task) { return task->poll(); }) &&
         std::ranges::all_of(on_device_, [](const OnDevice& call) { return call.work->is_done(); });
}

std::exception_ptr TaskWork::exception() const {
  for (const OnDevice& call : on_device_) {
    if (const auto failure = call.work->failure()) return to_torch(*failure);
  }
  return first_error(tasks_);
}

int TaskWork::sourceRank() const {
  TORCH_CHECK(tasks_.size() == 1 && tasks_[0]->done() && tasks_[0]->source() >= 0,
              "only a receive that has completed has a source rank");
  return tasks_[0]->source();
}

bool TaskWork::wait(std::chrono::milliseconds timeout) {
  const auto wait_for_tasks = [&] {
    for (const auto& task : tasks_) task->wait(detail::limit_from(timeout));
    for (const auto& [work, device] : on_device_) work->wait(current_stream_on(device));
  };
  guarded([&] {
    if (!profile_) return wait_for_tasks();
    profile_->around_wait(wait_for_tasks);
    profile_->end_span();
  });
  std::unique_lock lock(mutex_);
  const auto future = future_;
  lock.unlock();
  if (future && on_device_.empty()) future->wait();
  synchronize();
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> TaskWork::getFuture() {
  if (!on_device_.empty()) {
    guarded([&] {
      for (const auto& task : tasks_) task->wait();
    });
    return future_after(on_device_, outputs_);
  }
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
  const bool in_backward = torch::autograd::get_current_graph_task_id() != -1;
  guarded([&] {
    for (const auto& task : tasks_) {
      if (!task->on_done([countdown] { countdown->count(); }, in_backward)) countdown->count();
    }
  });
  // PyTorch waits for a future outside our code, so the record would not show it. DDP's wait begins
  // when backward ends.
  if (in_backward) {
    torch::autograd::Engine::get_default_engine().queue_callback([tasks = tasks_] {
      for (const auto& task : tasks) task->note_wait();
    });
  }
  countdown->count();
  return countdown->future;
}

}  // namespace stretto::adapter
