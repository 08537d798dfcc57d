// The kernel on CPU threads, against the CPU's own loops. It is a program of its own because it is
// also built from broken copies of the kernel, which must fail.

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "cuda/cpu_machine.h"
#include "kernels/reduce.h"

namespace stretto::test {
namespace {

using namespace detail::cuda;
using Bytes = std::vector<std::byte>;

constexpr std::array kElementTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

struct Gpus {
  static constexpr std::uint32_t kLaneVectors = 6;

  explicit Gpus(int size)
      : size(size),
        status(size),
        memory(size, std::vector<Region>(Region::bytes(kLaneVectors) / sizeof(Region) + 1)) {}

  AllReduceArgs args_of(int rank, std::chrono::nanoseconds timeout) {
    AllReduceArgs args{};
    for (int peer = 0; peer < size; ++peer) args.regions[peer] = memory[peer].data();
    args.status = &status[rank];
    args.timeout_nanoseconds = timeout.count();
    args.lane_vectors = kLaneVectors;
    args.rank = rank;
    args.size = size;
    return args;
  }

  void run(const std::function<void(int)>& body) const {
    std::deque<std::jthread> ranks;
    for (int rank = 0; rank < size; ++rank) ranks.emplace_back(body, rank);
  }

  int size;
  std::vector<std::uint64_t> status;
  std::vector<std::vector<Region>> memory;
};

// Any bits, so infinities, NaNs and denormals are among them.
Bytes random_bytes(std::size_t count, std::uint32_t seed) {
  std::minstd_rand random(seed + 1);
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() >> 8);
  return bytes;
}

void run_random_calls(Gpus& gpus, int rank) {
  std::mt19937 common(gpus.size);
  std::mt19937 own(rank);
  for (std::uint32_t call = 0; call < 96U / gpus.size; ++call) {
    AllReduceArgs args = gpus.args_of(rank, std::chrono::seconds(20));
    args.element = static_cast<Element>(common() % 3);
    args.count = 1 + common() % (call % 4 == 0 ? 9 : 200);
    args.two_shot = common() % 2 == 0;
    const std::uint32_t blocks = 1 + common() % 3;
    const DType dtype = kElementTypes.at(static_cast<std::size_t>(args.element));
    const std::size_t bytes = args.count * detail::size_of(dtype);
    Bytes memory(3 * (bytes + 32));
    const auto place = [&](int index) {
      return memory.data() + index * (bytes + 16) + own() % 2 * detail::size_of(dtype);
    };
    std::byte* const in = place(0);
    std::byte* const residual = own() % 2 == 0 ? place(1) : nullptr;
    args.in = in;
    args.residual = residual;
    args.out = own() % 2 == 0 ? in : place(2);
    // As a graph is replayed: the same arguments, with new values behind them.
    for (std::uint32_t replay = 0; replay < 2; ++replay) {
      std::vector<Bytes> inputs;
      std::vector<const std::byte*> sources;
      inputs.reserve(gpus.size + 1);
      for (int peer = 0; peer <= gpus.size; ++peer)
        sources.push_back(
            inputs.emplace_back(random_bytes(bytes, (call * 2 + replay) * 9 + peer)).data());
      std::ranges::copy(inputs[rank], in);
      if (residual != nullptr) std::ranges::copy(inputs.back(), residual);
      Bytes expected(bytes);
      detail::reduce_kernel(dtype, ReduceOp::kSum)(
          {expected.data(), sources.data(), gpus.size, nullptr, residual}, 0, args.count);
      launch_on_threads(args, blocks);
      EXPECT_TRUE(std::equal(expected.begin(), expected.end(), args.out))
          << "wrong value in call " << call;
    }
  }
}

TEST(CudaKernel, GivesTheBitsOfTheCpu) {
  for (const int size : {2, 3, 8}) {
    Gpus gpus(size);
    gpus.run([&](int rank) { run_random_calls(gpus, rank); });
  }
}

TEST(CudaKernel, ConvertsEveryHalfAsTheCpuDoes) {
  std::vector<std::uint16_t> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  for (const std::uint16_t other : {0x0001, 0x1400, 0x3c01, 0x4b80, 0xfbff}) {
    const std::vector<std::uint16_t> same(all.size(), other);
    const std::array sources = {std::as_bytes(std::span(all)).data(),
                                std::as_bytes(std::span(same)).data()};
    const auto check = [&]<class Format>(DType dtype, Format) {
      std::vector<std::uint16_t> sums(all.size());
      detail::reduce_kernel(dtype, ReduceOp::kSum)(
          {reinterpret_cast<std::byte*>(sums.data()), sources.data(), 2}, 0, all.size());
      for (const std::uint16_t bits : all)
        ASSERT_EQ(Format::narrow(Format::widen(bits) + Format::widen(other)), sums[bits]) << bits;
    };
    check(DType::kFloat16, Float16());
    check(DType::kBFloat16, BFloat16());
  }
}

// Each rank sums `count_of(rank)` ones, if that is not zero. A failure must leave only NaNs.
void expect_failure(Gpus& gpus, std::chrono::nanoseconds timeout,
                    const std::function<std::size_t(int)>& count_of) {
  gpus.run([&](int rank) {
    std::vector<float> data(count_of(rank), 1);
    AllReduceArgs args = gpus.args_of(rank, timeout);
    args.in = args.out = reinterpret_cast<std::byte*>(data.data());
    args.count = data.size();
    launch_on_threads(args, 1);
    EXPECT_TRUE(std::ranges::all_of(data, is_nan));
  });
}

TEST(CudaKernel, NamesAnAbsentRankAndStaysFailed) {
  Gpus gpus(3);
  expect_failure(gpus, std::chrono::milliseconds(100), [](int rank) { return rank == 1 ? 0 : 40; });
  EXPECT_EQ(gpus.status[0], 1 << 8 | static_cast<int>(Status::kTimedOut));
  expect_failure(gpus, std::chrono::hours(1), [](int rank) { return rank == 1 ? 0 : 40; });
}

TEST(CudaKernel, NoticesAMismatchAndAnAbort) {
  Gpus mismatched(2);
  expect_failure(mismatched, std::chrono::hours(1), [](int rank) { return 4 + rank; });
  EXPECT_EQ(mismatched.status[1], static_cast<int>(Status::kMismatch));
  Gpus aborted(2);
  aborted.status[0] = static_cast<int>(Status::kAborted);
  expect_failure(aborted, std::chrono::hours(1), [](int rank) { return rank == 0 ? 4 : 0; });
}

}  // namespace
}  // namespace stretto::test
