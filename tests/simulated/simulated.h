#pragma once

// A PyTorch device for the tests, called "sim", on top of ThreadDevice. Its streams run late, and
// its allocators overwrite memory as soon as the host lets go of it. So a missing wait for a
// stream, or a missing owner of some memory, gives a wrong value.

#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>
#include <pybind11/pybind11.h>

#include <cstddef>
#include <functional>
#include <memory>

#include "cuda/thread_device.h"

namespace stretto::test::sim {

inline const c10::Device kDevice(c10::kPrivateUse1, 0);

// streams.cpp.
struct Timing {
  bool one_queue = false;
  ThreadDevice::Clock::duration lag_of_default_stream = {};
  ThreadDevice::Clock::duration lag_of_other_streams = {};
};
void start_device(const Timing& timing);
const std::shared_ptr<ThreadDevice>& device();
c10::Stream current_stream();
c10::Stream new_stream();
void* handle_of(c10::Stream stream);
void synchronize(c10::Stream stream);
inline void enqueue(std::function<void()> work) {
  ThreadDevice::enqueue(handle_of(current_stream()), std::move(work));
}

// memory.cpp.
void register_memory();
c10::Allocator& device_allocator();
void record_stream(const c10::DataPtr& memory, c10::Stream stream);
bool is_pinned(const void* data);
struct MemoryCounts {
  std::size_t reserved_bytes = 0;
  std::size_t recorded_streams = 0;
};
MemoryCounts memory_counts();

// operators.cpp. A tensor on the CPU in the same memory, which it does not own, as a kernel has it.
at::Tensor alias_on_cpu(const at::Tensor& tensor);

// backend.cpp.
void bind_backend(pybind11::module_& module);

}  // namespace stretto::test::sim
