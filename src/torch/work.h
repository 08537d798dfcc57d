#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>
#include <memory>
#include <vector>

#include "sched/task.h"
#include "torch/profile.h"

namespace stretto::adapter {

// The handle of one task, or of all that were issued in a coalescing block. It holds the outputs;
// the tasks' call sequences hold the rest, and only until a wait.
class TaskWork final : public c10d::Work {
 public:
  using Tasks = std::vector<std::shared_ptr<detail::Task>>;

  TaskWork(int rank, c10d::OpType type, std::uint64_t sequence, Tasks tasks,
           std::vector<at::Tensor> outputs)
      : Work(rank, type),
        sequence_(sequence),
        tasks_(std::move(tasks)),
        outputs_(std::move(outputs)) {}

  const Tasks& tasks() const { return tasks_; }
  // These must be called before the work is handed to the program.
  void set_profile(std::shared_ptr<Profile> profile);
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }
  void start_timing();
  void note_flight_recorder() { has_flight_recorder_ = true; }
  void on_success(std::function<void()> callback);

  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override { return outputs_; }
  bool wait(std::chrono::milliseconds timeout) override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;
  float getDuration() const override;
  uint64_t getSequencenumber() const override { return sequence_; }
  // NOLINTBEGIN: older releases have nothing to override.
  std::chrono::milliseconds getTimeout() const { return timeout_; }
  uint64_t getCompletionKey() const { return key_; }
  bool hasFutureResult() const { return true; }
  // NOLINTEND

 private:
  struct Outcome;

  static std::uint64_t next_key();
  // Starts to observe the tasks, the first time.
  std::shared_ptr<Outcome> outcome();

  std::uint64_t sequence_;
  Tasks tasks_;
  std::vector<at::Tensor> outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::shared_ptr<Profile> profile_;
  std::shared_ptr<Outcome> outcome_;
  std::chrono::milliseconds timeout_{};
  std::optional<detail::Clock::time_point> issued_;
  bool has_flight_recorder_ = false;
  std::uint64_t key_ = next_key();
};

}  // namespace stretto::adapter
