// Only c10's device-neutral classes are used, so this compiles against a PyTorch without CUDA.

#include "torch/on_device.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include "base/errors.h"
#include "torch/errors.h"

namespace stretto::adapter {
namespace {

template <class AnyStream>
detail::cuda::StreamHandle handle_of(const AnyStream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    // Older releases have only CUDAStream::stream(), and a CUDAStream is a Stream.
    static void* const method = dlsym(dlopen("libc10_cuda.so", RTLD_NOW | RTLD_NOLOAD),
                                      "_ZNK3c104cuda10CUDAStream6streamEv");
    if (method == nullptr) detail::reject("this PyTorch does not tell its CUDA streams");
    return reinterpret_cast<detail::cuda::StreamHandle (*)(const AnyStream*)>(method)(&stream);
  }
}

}  // namespace

detail::cuda::StreamHandle current_stream_on(c10::Device device) {
  return handle_of(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

c10::intrusive_ptr<c10::ivalue::Future> future_after(const std::vector<OnDevice>& calls,
                                                     const std::vector<at::Tensor>& outputs) {
  const c10::Device device = calls.front().device;
  const c10::Stream aside =
      c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  guarded([&] {
    for (const OnDevice& call : calls) call.work->order(handle_of(aside));
  });
  const c10::StreamGuard guard(aside);
  auto future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
  future->markCompleted(outputs);
  return future;
}

}  // namespace stretto::adapter
