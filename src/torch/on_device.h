#pragma once

#include <ATen/core/ivalue.h>

#include "cuda/device_group.h"

namespace stretto::adapter {

struct OnDevice {
  std::shared_ptr<detail::cuda::DeviceWork> work;
  c10::Device device;
};

detail::cuda::StreamHandle current_stream_on(c10::Device device);

// Complete at once. Whoever waits for it, or attaches a callback, has a stream wait for the calls.
c10::intrusive_ptr<c10::ivalue::Future> future_after(const std::vector<OnDevice>& calls,
                                                     const std::vector<at::Tensor>& outputs);

}  // namespace stretto::adapter
