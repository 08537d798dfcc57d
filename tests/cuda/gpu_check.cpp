// The kernels on one real GPU, with each rank a thread that has a stream. It compares their bits
// with the CPU's, also in a replayed graph, and times them against copying first and then reducing.

#include <cuda_runtime.h>

#include <iomanip>
#include <iostream>
#include <random>

#include "base/text.h"
#include "comm/group_access.h"
#include "cuda/all_reduce_kernel.h"
#include "kernels/reduce.h"
#include "support/ranks.h"
#include "support/setting.h"

namespace stretto::test {
namespace {

using detail::BufferList;
using Bytes = std::vector<std::byte>;

constexpr std::size_t kRoom = (std::size_t{4} << 20) + 256;

void must(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

// Allocating or freeing would wait for another rank's spinning kernel, so all of that is done
// apart.
class GpuCheck {
 public:
  explicit GpuCheck(Rank& rank)
      : rank_(rank), kernel_(detail::GroupAccess::communicator(rank.group), [] {
          return detail::cuda::open_gpu(0);
        }) {
    if (!kernel_.obstacle().empty()) throw std::runtime_error(kernel_.obstacle());
    must(cudaMalloc(reinterpret_cast<void**>(&memory_), 3 * kRoom));
    must(cudaMallocHost(reinterpret_cast<void**>(&pinned_), kRoom));
    must(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    settle();
  }

  void check_bits() {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      for (const std::size_t count : {1, 7, 4096, 70'001, 1'000'003}) {
        std::byte* const in = memory_ + count % 2 * detail::size_of(dtype);
        const cudaGraphExec_t graph = capture([&] { reduce(dtype, count, in, memory_ + kRoom); });
        for (int turn = 0; turn < 3; ++turn) {
          const Bytes expected = upload(dtype, count, in, turn);
          turn == 0 ? reduce(dtype, count, in, memory_ + kRoom)
                    : must(cudaGraphLaunch(graph, stream_));
          must(
              cudaMemcpyAsync(pinned_, output(), expected.size(), cudaMemcpyDeviceToHost, stream_));
          settle();
          if (!std::equal(expected.begin(), expected.end(), pinned_)) {
            throw std::runtime_error(detail::cat("wrong value in ", detail::name_of(dtype), "[",
                                                 count, "], turn ", turn));
          }
        }
      }
    }
  }

  void time_fusion() {
    for (const std::size_t bytes : {1 << 10, 1 << 14, 1 << 16, 1 << 18, 1 << 22}) {
      const double fused =
          microseconds([&] { reduce(DType::kFloat32, bytes / 4, memory_, nullptr); });
      const double copied = microseconds([&] {
        must(cudaMemcpyAsync(memory_ + kRoom, memory_, bytes, cudaMemcpyDeviceToDevice, stream_));
        reduce(DType::kFloat32, bytes / 4, memory_ + kRoom, nullptr);
      });
      if (rank_.rank != 0) continue;
      std::cout << std::fixed << std::setprecision(2) << rank_.world.size << " ranks on one GPU, "
                << bytes / 1024 << " KiB: fused " << fused << " us, copy then reduce " << copied
                << " us\n";
    }
  }

 private:
  std::byte* output() const { return memory_ + 2 * kRoom; }

  void settle() {
    must(cudaStreamSynchronize(stream_));
    rank_.group.barrier();
  }

  void reduce(DType dtype, std::size_t count, const std::byte* in, const std::byte* residual) {
    detail::Call call({detail::Op::kAllReduce, dtype}, BufferList::single(in, count),
                      BufferList::single(output(), count));
    call.residual = residual;
    using enum detail::cuda::AllReduceKernel::Buffers;
    kernel_.launch(call, kernel_.device().capture_of(stream_) != 0 ? kGraphs : kEager, stream_);
  }

  cudaGraphExec_t capture(const std::function<void()>& body) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t ready = nullptr;
    must(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    body();
    must(cudaStreamEndCapture(stream_, &graph));
    must(cudaGraphInstantiate(&ready, graph, 0));
    must(cudaGraphUpload(ready, stream_));
    settle();
    return ready;
  }

  // Of this rank's input and residual. Returns the CPU's result.
  Bytes upload(DType dtype, std::size_t count, std::byte* in, int turn) {
    const int size = rank_.world.size;
    std::vector<Bytes> inputs(size + 1, Bytes(count * detail::size_of(dtype)));
    std::vector<const std::byte*> sources;
    std::minstd_rand random(count + turn);
    for (Bytes& input : inputs) {
      for (std::byte& byte : input) byte = static_cast<std::byte>(random() >> 8);
      sources.push_back(input.data());
    }
    for (const auto& [to, from] : {std::pair(in, rank_.rank), std::pair(memory_ + kRoom, size)}) {
      must(cudaMemcpyAsync(to, sources[from], inputs[0].size(), cudaMemcpyHostToDevice, stream_));
    }
    settle();
    Bytes expected(inputs[0].size());
    detail::reduce_kernel(dtype, ReduceOp::kSum)(
        {expected.data(), sources.data(), size, nullptr, sources[size]}, 0, count);
    return expected;
  }

  // In a graph, so that the host's launches do not count. The median of 9.
  double microseconds(const std::function<void()>& call) {
    constexpr int kCalls = 200;
    const cudaGraphExec_t graph = capture([&] {
      for (int i = 0; i < kCalls; ++i) call();
    });
    std::array<double, 9> times{};
    for (double& time : times) {
      const auto start = detail::Clock::now();
      must(cudaGraphLaunch(graph, stream_));
      settle();
      time =
          std::chrono::duration<double, std::micro>(detail::Clock::now() - start).count() / kCalls;
    }
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  Rank& rank_;
  detail::cuda::AllReduceKernel kernel_;
  std::byte* memory_ = nullptr;
  std::byte* pinned_ = nullptr;
  cudaStream_t stream_ = nullptr;
};

}  // namespace
}  // namespace stretto::test

int main() try {
  using namespace stretto::test;
  const Setting eager("CUDA_MODULE_LOADING", "EAGER");
  const Setting queues("CUDA_DEVICE_MAX_CONNECTIONS", "32");
  for (const int size : {2, 3, 8}) {
    run_ranks({.size = size, .timeout = 20s}, [](Rank& rank) {
      GpuCheck check(rank);
      check.check_bits();
      check.time_fusion();
    });
  }
  std::cout << "All results have the CPU's bits.\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
