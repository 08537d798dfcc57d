// The host's side of the kernel. tests/python/devices runs it through PyTorch.
#include "cuda/all_reduce_kernel.h"

#include <cmath>

#include "comm/group_access.h"
#include "cuda/thread_device.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::cuda::AllReduceKernel;

struct KernelRank {
  explicit KernelRank(Rank& rank, bool has_peer_access = true)
      : kernel(detail::GroupAccess::communicator(rank.group),
               [&] {
                 device->has_peer_access = has_peer_access;
                 return device;
               },
               {.lane_bytes = 128, .bytes_per_block = 256, .one_shot_bytes = 100}) {}

  void start_sum(Floats& data, AllReduceKernel::Buffers buffers = {}) const {
    const auto both = detail::BufferList::single(data.data(), data.size());
    kernel.launch(detail::Call({detail::Op::kAllReduce, DType::kFloat32}, both, both), buffers,
                  buffers == AllReduceKernel::Buffers::kEager ? stream : graph_stream);
  }
  void finish() const {
    for (void* each : {stream, graph_stream}) ThreadDevice::synchronize(ThreadDevice::record(each));
  }

  std::shared_ptr<ThreadDevice> device = std::make_shared<ThreadDevice>();
  void* stream = device->new_stream();
  void* graph_stream = device->new_stream();
  AllReduceKernel kernel;
};

TEST(AllReduceKernel, LetsAGraphOverlapAnotherLaunch) {
  run_ranks({.size = 3}, [](Rank& rank) {
    const KernelRank gpu(rank);
    Floats replayed(100, 1);
    Floats eager(20, 2);
    for (int step = 0; step < 5; ++step) {
      gpu.start_sum(replayed, AllReduceKernel::Buffers::kGraphs);
      gpu.start_sum(eager);
    }
    gpu.finish();
    EXPECT_THAT(replayed, Each(243));
    EXPECT_THAT(eager, Each(486));
    EXPECT_FALSE(gpu.kernel.error());
  });
}

TEST(AllReduceKernel, TellsEveryRankWhyItCannotServe) {
  run_ranks({.size = 3}, [](Rank& rank) {
    EXPECT_EQ(KernelRank(rank, rank.rank != 1).kernel.obstacle(),
              "on rank 1, the device has no peer access");
  });
  run_ranks({.hosts = "a,b"}, [](Rank& rank) {
    EXPECT_EQ(KernelRank(rank).kernel.obstacle(), "its ranks must be on one host");
  });
  EXPECT_THAT(AllReduceKernel::obstacle_to(DType::kInt32, 1), HasSubstr("only float32"));
  EXPECT_THAT(AllReduceKernel::obstacle_to(DType::kFloat16, (4 << 20) + 1), HasSubstr("8 MiB"));
  EXPECT_EQ(AllReduceKernel::obstacle_to(DType::kFloat16, 4 << 20), "");
}

TEST(AllReduceKernel, NamesAnAbsentRankAndLeavesNans) {
  run_ranks({}, [](Rank& rank) {
    const KernelRank gpu(rank);
    if (rank.rank == 1) return;
    detail::GroupAccess::communicator(rank.group).set_timeout(100ms);
    Floats data(8, 1);
    gpu.start_sum(data);
    gpu.finish();
    EXPECT_THAT(gpu.kernel.error().value_or(Error({}, "")).what(),
                HasSubstr("timed out after 0.1 s in all_reduce on its GPU, waiting for rank 1"));
    EXPECT_TRUE(std::isnan(data[0]));
  });
}

TEST(AllReduceKernel, EndsWhenItIsAborted) {
  run_ranks({}, [](Rank& rank) {
    const KernelRank gpu(rank);
    if (rank.rank == 1) return;
    Floats data(8, 1);
    gpu.start_sum(data);
    gpu.kernel.abort();
    gpu.finish();
    EXPECT_FALSE(gpu.kernel.error());
    EXPECT_TRUE(std::isnan(data[0]));
  });
}

}  // namespace
}  // namespace stretto::test
