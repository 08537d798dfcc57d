#pragma once

#include "torch/plan.h"
#include "torch/work.h"

namespace stretto::adapter {

// A backend's calls on CUDA tensors. It touches no GPU before the first of them.
class CudaCalls {
 public:
  // Blocks until all of the group's ranks have come.
  explicit CudaCalls(const detail::Communicator& group);

  detail::Communicator& control_group() const { return *control_group_; }
  // Null unless it is `async`.
  c10::intrusive_ptr<TaskWork> run(const Plan& plan, c10d::OpType type, std::uint64_t sequence,
                                   bool async);
  void close();

 private:
  std::shared_ptr<detail::cuda::DeviceGroup> group_on(c10::Device device);

  std::shared_ptr<detail::Communicator> control_group_;
  std::mutex mutex_;
  std::optional<c10::Device> device_;
  std::shared_ptr<detail::cuda::DeviceGroup> group_;
};

}  // namespace stretto::adapter
