#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "cuda/nccl.h"
#include "cuda/region.h"

namespace stretto::detail::cuda {

// All that Stretto asks of one GPU. Tests have another, made of threads. Any thread may call, and
// failures throw kSystem.
class STRETTO_API Device {
 public:
  using Event = std::shared_ptr<void>;

  // Lets another process map some device memory.
  struct Handle {
    std::array<char, 64> opaque{};
    std::uint64_t process = 0;  // Within one process, the address serves.
    void* address = nullptr;
  };

  virtual ~Device() = default;

  virtual std::shared_ptr<void> new_stream() = 0;
  // Tells the captures of graphs apart. Zero if the stream is in none.
  virtual std::uint64_t capture_of(StreamHandle stream) = 0;
  virtual Event record(StreamHandle stream) = 0;
  virtual void wait(StreamHandle stream, const Event& event) = 0;
  // Not for an event that was recorded in a graph's capture.
  virtual bool is_done(const Event& event) = 0;
  // Waits for all streams.
  virtual void synchronize_all() = 0;

  // Zeros, which are never freed: a peer may still have them mapped. Empty if there are no kernels.
  virtual std::optional<Handle> share(std::size_t bytes) = 0;
  // Null if this device cannot reach that one.
  virtual std::shared_ptr<void> open(const Handle& handle) = 0;
  // A zero in host memory, which kernels see at the same address. It is never freed either.
  virtual std::uint64_t* new_status_word() = 0;
  virtual void launch(const AllReduceArgs& args, int blocks, StreamHandle stream) = 0;

  // Runs `use` with this device as the thread's current one, as NCCL needs.
  virtual void with_nccl(const std::function<void(const Nccl&)>& use) = 0;
};

// Throws kSystem if there is no driver, or no such GPU.
STRETTO_API std::shared_ptr<Device> open_gpu(int index);

// Empty if nvcc was not found when this was built.
STRETTO_API std::span<const std::byte> kernel_image();

}  // namespace stretto::detail::cuda
