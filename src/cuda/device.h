#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "cuda/region.h"
#include "stretto/export.h"

namespace stretto::detail::cuda {

using StreamHandle = void*;  // A cudaStream_t.

// What the all-reduce kernel needs of a GPU, beyond PyTorch's generic streams and events. Tests
// have another device, made of threads. Any thread may call, and failures throw kSystem.
class STRETTO_API Device {
 public:
  // Lets another process map some device memory.
  struct Handle {
    std::array<char, 64> opaque{};
    std::array<char, 16> bus_id{};  // The GPU's address on the PCI bus.
    std::uint64_t process = 0;      // Ranks in the same process use `address` directly.
    void* address = nullptr;
  };

  virtual ~Device() = default;

  // Tells the captures of graphs apart. Zero if the stream is in none.
  virtual std::uint64_t capture_of(StreamHandle stream) = 0;
  // Allocates zeroed device memory. It is never freed, because a peer may still have it mapped.
  virtual Handle share(std::size_t bytes) = 0;
  virtual std::shared_ptr<void> open(const Handle& handle) = 0;
  // Allocates a zeroed word in host memory, which kernels see at the same address. It is never
  // freed either.
  virtual std::uint64_t* new_status_word() = 0;
  virtual void launch(const AllReduceArgs& args, int blocks, StreamHandle stream) = 0;
};

// Throws kSystem if there is no driver, or no such GPU.
STRETTO_API std::shared_ptr<Device> open_gpu(int index);

// Empty if nvcc was not found when this was built.
STRETTO_API std::span<const std::byte> kernel_image();

}  // namespace stretto::detail::cuda
