// Only c10's device-neutral classes are used, so this compiles against a PyTorch without CUDA.

#include "torch/on_device.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torch/errors.h"

namespace stretto::adapter {

detail::cuda::StreamHandle current_stream_on(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
}

c10::intrusive_ptr<c10::ivalue::Future> future_after(const std::vector<OnDevice>& calls,
                                                     const std::vector<at::Tensor>& outputs) {
  const c10::Device device = calls.front().device;
  const c10::Stream aside =
      c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  guarded([&] {
    for (const OnDevice& call : calls) call.work->order(aside.native_handle());
  });
  const c10::StreamGuard guard(aside);
  auto future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
  future->markCompleted(outputs);
  return future;
}

}  // namespace stretto::adapter
