#pragma once

#include <c10/core/Event.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "torch/forwarded_group.h"
#include "torch/observer.h"
#include "torch/packed_tensors.h"

namespace stretto::adapter {

// Calls that the inner backend has taken together: a single one, or a coalescing block.
struct ForwardedCalls {
  std::vector<Observer::Announced> announced = {};
  std::optional<c10::Stream> stream = {};  // The one that was current, unless they are on the CPU.
  PackedTensors packed = {};
  std::function<void()> after_wait = {};
};

// The inner backend's Work, with the group's failure in place of that backend's errors.
class ForwardedWork final : public c10d::Work {
 public:
  // `inner` is null if the current stream is already in order after the calls.
  ForwardedWork(std::shared_ptr<ForwardedGroup> group, c10::intrusive_ptr<c10d::Work> inner,
                ForwardedCalls calls);

  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override;
  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  int sourceRank() const override { return inner().sourceRank(); }
  void abort() override { inner().abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return inner().getFutureResult();
  }
  float getDuration() const override { return inner().getDuration(); }
  uint64_t getSequencenumber() const override { return inner().getSequencenumber(); }
  // NOLINTBEGIN: older releases have nothing to override.
  std::chrono::milliseconds getTimeout() const;
  bool hasFutureResult() const;
  // NOLINTEND

 private:
  c10d::Work& inner() const;
  bool wait_for_inner(std::chrono::milliseconds timeout);
  void unpack();

  std::shared_ptr<ForwardedGroup> group_;
  c10::intrusive_ptr<c10d::Work> inner_;
  ForwardedCalls calls_;
  bool is_packed_;  // The inner work's results are not the program's tensors.
  std::once_flag unpacked_;
  std::optional<c10::Event> end_of_unpacking_;
};

}  // namespace stretto::adapter
