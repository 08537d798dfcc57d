#pragma once

// What torch.profiler and the execution-trace observer get to see of a call.

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <functional>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "call/call.h"

namespace stretto::adapter {

struct ProfiledGroup {
  std::string backend;  // The backend's name as the program gave it.
  std::string name;
  std::string description;
  std::vector<int> global_ranks;
  int rank = 0;
};

struct Parameters {
  c10d::OpType type;
  bool async = false;
  std::span<const detail::Call> calls = {};
  std::vector<at::Tensor> inputs = {};
  std::vector<at::Tensor> outputs = {};
};

// A call is a `record_param_comms` with NCCL's fields while it is issued, and another named "wait"
// while it is waited for. A span such as "stretto:all_reduce" lasts until it is done.
class Profile {
 public:
  Profile(ProfiledGroup group, std::int64_t sequence, bool is_transfer);

  void around_issue(const Parameters& parameters, const std::function<void()>& issue);
  void around_wait(const std::function<void()>& wait);
  // Any thread may call it, and only the first call counts.
  void end_span();

 private:
  ProfiledGroup group_;
  std::tuple<std::int64_t, bool> sequence_;
  std::function<void()> end_;
  std::once_flag ended_;
};

}  // namespace stretto::adapter
