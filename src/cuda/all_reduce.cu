// The GPU as the kernel's Machine. It is compiled into an image that the driver loads.

#include <cuda/atomic>
#include <cuda/ptx>

#include "cuda/all_reduce_body.h"

namespace {

struct Gpu {
  using Word = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>;

  __device__ std::uint32_t thread() const { return threadIdx.x; }
  __device__ std::uint32_t threads() const { return blockDim.x; }
  __device__ std::uint32_t block() const { return blockIdx.x; }
  __device__ std::uint32_t blocks() const { return gridDim.x; }
  __device__ bool sync_any(bool vote) const { return __syncthreads_or(vote) != 0; }

  __device__ void store_release(std::uint64_t& word, std::uint64_t value) const {
    Word(word).store(value, cuda::memory_order_release);
  }
  __device__ void store_relaxed(std::uint64_t& word, std::uint64_t value) const {
    Word(word).store(value, cuda::memory_order_relaxed);
  }
  __device__ std::uint64_t load_acquire(std::uint64_t& word) const {
    return Word(word).load(cuda::memory_order_acquire);
  }
  __device__ std::uint64_t load_relaxed(std::uint64_t& word) const {
    return Word(word).load(cuda::memory_order_relaxed);
  }

  __device__ void pause() const {}
  __device__ std::uint64_t nanoseconds() const { return cuda::ptx::get_sreg_globaltimer(); }
};

namespace ours = stretto::detail::cuda;

}  // namespace

extern "C" __global__ void __launch_bounds__(ours::kBlockThreads, 1)
    stretto_all_reduce(const __grid_constant__ ours::AllReduceArgs args) {
  Gpu gpu;
  ours::all_reduce_body(gpu, args);
}
