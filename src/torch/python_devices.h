#pragma once

// What the Forwarder asks of stretto._devices. Each function takes the GIL.

#include <chrono>
#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "cuda/device.h"

namespace stretto::adapter {

struct InnerRequest {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  std::vector<int> global_ranks;
  std::string name;
  std::chrono::milliseconds timeout{};
  c10::intrusive_ptr<c10d::Backend::Options> options;  // The program's, or null.
  c10::Device device;
  bool are_all_here = false;  // All ranks are making theirs, so it may wait for them.
};

// Makes PyTorch's own backend for the device.
c10::intrusive_ptr<c10d::Backend> make_inner_backend(const InnerRequest& request);

// Whether the program has used the device, so that asking about it does no harm.
bool has_started_device();

// Throws kSystem if the kernel cannot run on it.
std::shared_ptr<detail::cuda::Device> open_device(c10::Device device);

}  // namespace stretto::adapter
