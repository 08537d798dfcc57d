#pragma once

// Only c10's device-neutral classes are used for streams and events. So the adapter compiles
// against a PyTorch without CUDA, and runs on any device.

#include <ATen/core/ivalue.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>
#include <vector>

namespace stretto::adapter {

inline c10::Device current_device(c10::DeviceType type) {
  return c10::impl::VirtualGuardImpl(type).getDevice();
}

inline c10::Stream current_stream_on(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// The same, but there is none for the CPU.
inline std::optional<c10::Stream> current_stream_of(c10::Device device) {
  return device.is_cpu() ? std::nullopt : std::optional(current_stream_on(device));
}

inline c10::Event event_after(c10::Stream stream) {
  c10::Event event(stream.device_type());
  event.record(stream);
  return event;
}

// A future that is complete at once. Whoever waits for it, or attaches a callback, has a stream
// wait for what is on `stream` now. There is no stream for tensors on the CPU.
inline c10::intrusive_ptr<c10::ivalue::Future> future_after(
    std::optional<c10::Stream> stream, const std::vector<at::Tensor>& outputs) {
  const c10::OptionalStreamGuard guard(stream);
  std::vector<c10::Device> devices;
  if (stream) devices.push_back(stream->device());
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  future->markCompleted(outputs);
  return future;
}

}  // namespace stretto::adapter
