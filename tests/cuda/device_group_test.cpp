#include "cuda/device_group.h"

#include <cmath>
#include <latch>

#include "comm/group_access.h"
#include "cuda/thread_device.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::BufferList;
using detail::Call;
using detail::Op;

// Like PyTorch's caching allocator, it hands memory out again as soon as the host lets go of it.
class EagerAllocator {
 public:
  using Block = std::shared_ptr<Floats>;

  Block take() {
    if (free_.empty()) free_.push_back(&all_.emplace_back(300));
    Floats* const block = free_.back();
    free_.pop_back();
    return {block, [this](Floats* freed) { free_.push_back(freed); }};
  }

  std::size_t reserved() const { return all_.size(); }

 private:
  std::deque<Floats> all_;
  std::vector<Floats*> free_;
};

// A rank's program, with its current stream.
struct GpuRank {
  explicit GpuRank(Rank& rank, bool one_queue = false)
      : rank(rank.rank),
        device(std::make_shared<ThreadDevice>(rank, one_queue)),
        control_group(control_group_of(rank.group)),
        group(detail::cuda::DeviceGroup::make(control_group, device,
                                              {.lane_bytes = 128,
                                               .bytes_per_block = 256,
                                               .one_shot_bytes = 100,
                                               .kernel_bytes = 800})) {}
  ~GpuRank() { device->synchronize(current.get()); }
  GpuRank(const GpuRank&) = delete;
  GpuRank& operator=(const GpuRank&) = delete;

  auto issue(const Call& call, bool async = false, std::shared_ptr<const void> owner = {}) const {
    return group->issue({&call, 1}, current.get(), async, std::move(owner));
  }

  void compute(std::function<void()> work) const {
    ThreadDevice::enqueue(current.get(), std::move(work));
  }

  Error await_failure() const {
    device->synchronize(current.get());
    for (;; std::this_thread::sleep_for(1ms)) {
      if (const auto failure = control_group->failure()) return failure->error();
    }
  }

  int rank;
  EagerAllocator allocator;
  std::shared_ptr<ThreadDevice> device;
  std::shared_ptr<void> current = device->new_stream();
  std::shared_ptr<detail::Communicator> control_group;
  std::shared_ptr<detail::cuda::DeviceGroup> group;
};

Call sum_of(Floats& data, std::size_t count) {
  return Call({Op::kAllReduce, DType::kFloat32}, BufferList::single(data.data(), count),
              BufferList::single(data.data(), count));
}

// Each step fills an input slowly, sums it aside into another block, and drops the input at once.
void overlap_steps(GpuRank& gpu, int size) {
  for (int step = 0; step < 12; ++step) {
    const Stream::Scope scope{Stream(step % 3 == 0 ? "a" : "b")};
    const std::size_t count = std::array{5, 150, 300}.at(step / 2 % 3);
    auto in = gpu.allocator.take();
    const auto out = gpu.allocator.take();
    gpu.compute([&gpu, step, in = in.get()] {
      std::this_thread::sleep_for(std::chrono::microseconds(300 * (gpu.rank + step % 2)));
      std::ranges::fill(*in, step + gpu.rank);
    });
    Call call = sum_of(*in, count);
    call.out = BufferList::single(out->data(), count);
    const bool async = step % 4 != 3;
    const auto work = gpu.issue(call, async, async ? in : nullptr);
    in = nullptr;
    gpu.compute([other = gpu.allocator.take().get()] { std::ranges::fill(*other, -1); });
    work->wait(gpu.current.get());
    gpu.compute([=, out = out.get()] {
      EXPECT_THAT(std::span(*out).first(count), Each(step * size + size * (size - 1) / 2)) << step;
    });
  }
  EXPECT_EQ(gpu.allocator.reserved(), 3);
}

TEST(DeviceGroup, OrdersStreamsAndLetsGoOfMemoryAtTheWait) {
  for (const bool one_queue : {false, true}) {
    for (const std::string_view mode : {"kernels", "not asked for", "no peer access", "hosts"}) {
      const Setting kernels("STRETTO_CUDA_KERNELS", mode == "not asked for" ? "0" : "1");
      run_ranks({.size = 3, .hosts = mode == "hosts" ? "a,a,b" : ""}, [&](Rank& rank) {
        GpuRank gpu(rank, one_queue);
        gpu.device->has_peer_access = mode != "no peer access" || rank.rank != 1;
        overlap_steps(gpu, 3);
        EXPECT_EQ(gpu.device->launches, mode == "kernels" ? 8 : 0) << mode;
      });
    }
  }
}

TEST(DeviceGroup, WaitingDoesNotBlockTheHostAndDroppedCallsAreFreedLater) {
  run_ranks({}, [](Rank& rank) {
    GpuRank gpu(rank);
    auto block = gpu.allocator.take();
    gpu.issue(sum_of(*block, 4));
    std::atomic<bool> go = false;
    gpu.compute([&] {
      while (!go) std::this_thread::sleep_for(1ms);
    });
    const auto work = gpu.issue(sum_of(*block, 4), true, block);
    work->wait(gpu.current.get());
    EXPECT_FALSE(work->is_done());
    gpu.issue(sum_of(*block, 4), true, block);
    EXPECT_EQ(block.use_count(), 2);
    go = true;
    gpu.group->flush();
    EXPECT_EQ(block.use_count(), 1);
  });
}

TEST(DeviceGroup, GivesNcclWhatTheCpuWouldCompute) {
  run_ranks({.size = 3}, [](Rank& rank) {
    GpuRank gpu(rank);
    for (int number = 1; number < 2 * static_cast<int>(Op::kSend); ++number) {
      const auto op = static_cast<Op>(std::max(number / 2, 1));
      std::array<Floats, 2> outputs = {Floats(12), Floats(12)};
      for (Floats& out : outputs) {
        Floats in(12);
        std::iota(in.begin(), in.end(), 20 * rank.rank);
        if (op == Op::kBroadcast) out = in;
        const auto side = [&](Floats& data, bool many, std::vector<detail::Segment>& segments) {
          for (const int place : {2, 0, 1})
            segments.push_back({reinterpret_cast<std::byte*>(&data[4 * place]), 4});
          return many && number % 2 == 1 ? BufferList::listed(segments)
                                         : BufferList::strided(data.data(), 4, many ? 16 : 0);
        };
        std::array<std::vector<detail::Segment>, 2> lists;
        Call call({op, DType::kFloat32,
                   reduces(op) ? (number % 2 == 1 ? ReduceOp::kPremulSum : ReduceOp::kAvg)
                               : ReduceOp::kSum,
                   0, from_root(op) || to_root(op) ? 1 : 0});
        if (op != Op::kScatter || rank.rank == 1)
          call.in = side(op == Op::kBroadcast ? out : in, input_is_per_peer(op), lists[0]);
        if (!to_root(op) || rank.rank == 1) call.out = side(out, output_is_per_peer(op), lists[1]);
        call.factor = rank.rank + 0.5;
        if (&out == outputs.data()) {
          gpu.issue(call);
        } else {
          detail::GroupAccess::communicator(rank.group).run(call);
        }
        gpu.device->synchronize(gpu.current.get());
      }
      EXPECT_EQ(outputs[0], outputs[1]) << name_of(op);
    }
  });
}

TEST(DeviceGroup, ARingOfSendsNeedsNoOrder) {
  run_ranks({.size = 3}, [](Rank& rank) {
    GpuRank gpu(rank);
    for (int step = 0; step < 3; ++step) {
      Floats out(3, static_cast<float>(rank.rank + step));
      Floats in(3);
      const auto send =
          gpu.issue(Call({.op = Op::kSend, .dtype = DType::kFloat32, .root = (rank.rank + 1) % 3},
                         BufferList::single(out.data(), 3)),
                    true);
      gpu.issue(Call({.op = Op::kRecv, .dtype = DType::kFloat32, .root = (rank.rank + 2) % 3}, {},
                     BufferList::single(in.data(), 3)));
      send->wait(gpu.current.get());
      gpu.device->synchronize(gpu.current.get());
      EXPECT_THAT(in, Each((rank.rank + 2) % 3 + step));
    }
  });
}

TEST(DeviceGroup, MistakesEndTheDevicesWaitWithTheCpusWords) {
  for (const std::string_view mode : {"NCCL", "kernels", "hosts"}) {
    const Setting setting("STRETTO_CUDA_KERNELS", mode == "kernels" ? "1" : "0");
    const auto check = [&](const char* words,
                           const std::function<void(GpuRank&, Floats&)>& mistake) {
      run_ranks({.timeout = 1s, .hosts = mode == "hosts" ? "a,b" : ""}, [&](Rank& rank) {
        Floats data(8);
        GpuRank gpu(rank);
        for (const char* name : {"a", "b"}) {
          const Stream::Scope scope{Stream(name)};
          gpu.issue(sum_of(data, 8));
        }
        gpu.device->synchronize(gpu.current.get());
        rank.group.barrier();
        const Stream::Scope scope{Stream("a")};
        try {
          mistake(gpu, data);
        } catch (const Error& error) {  // A peer may see it before this rank has launched.
          EXPECT_THAT(error.what(), HasSubstr(words));
        }
        EXPECT_THAT(gpu.await_failure().what(), HasSubstr(words));
        EXPECT_THAT(error_of([&] { gpu.issue(sum_of(data, 8)); }).what(), HasSubstr(words));
      });
    };
    check(
        "call 3: rank 0 called all_reduce(float32[4], sum), but rank 1 called "
        "all_reduce(float32[5], sum)",
        [](GpuRank& gpu, Floats& data) { gpu.issue(sum_of(data, 4 + gpu.rank)); });
    check(R"(on the stream "b", but rank 0 on the stream "a")", [](GpuRank& gpu, Floats& data) {
      const Stream::Scope scope{Stream(gpu.rank == 0 ? "a" : "b")};
      gpu.issue(sum_of(data, 8));
    });
    check("timed out after 1 s in all_reduce(float32[8], sum) waiting for rank 1",
          [](GpuRank& gpu, Floats& data) {
            if (gpu.rank == 0) gpu.issue(sum_of(data, 8));
          });
  }
}

TEST(DeviceGroup, AGraphReplaysAndNamesTheRankThatStopsReplaying) {
  const Setting kernels("STRETTO_CUDA_KERNELS", "1");
  run_ranks({.timeout = 1s}, [](Rank& rank) {
    Floats data(100, 1);
    GpuRank gpu(rank);
    gpu.issue(sum_of(data, 100));
    ThreadDevice::begin_capture(gpu.current.get());
    gpu.issue(sum_of(data, 100));
    const auto graph = ThreadDevice::end_capture(gpu.current.get());
    for (int replay = 0; replay < 3; ++replay) gpu.compute(graph);
    gpu.compute([&] { EXPECT_THAT(data, Each(16)); });
    if (rank.rank == 0) gpu.compute(graph);
    EXPECT_THAT(
        gpu.await_failure().what(),
        HasSubstr("rank 0 timed out after 1 s in all_reduce on its GPU, waiting for rank 1"));
    EXPECT_EQ(std::isnan(data[0]), rank.rank == 0);
  });
}

TEST(DeviceGroup, AReplayMayOverlapAnAsynchronousCall) {
  const Setting kernels("STRETTO_CUDA_KERNELS", "1");
  run_ranks({}, [](Rank& rank) {
    Floats replayed(100, 0.5);
    Floats eager(100, 3);
    GpuRank gpu(rank);
    gpu.issue(sum_of(replayed, 100));
    ThreadDevice::begin_capture(gpu.current.get());
    gpu.issue(sum_of(replayed, 100));
    const auto graph = ThreadDevice::end_capture(gpu.current.get());
    for (int step = 0; step < 10; ++step) {
      const auto work = gpu.issue(sum_of(eager, 100), true);
      gpu.compute(graph);
      work->wait(gpu.current.get());
    }
    gpu.group->flush();
    EXPECT_THAT(replayed, Each(1024));
    EXPECT_THAT(eager, Each(3072));
  });
}

TEST(DeviceGroup, APeerMayLeaveWhileThisGpuIsStillBusy) {
  run_ranks({}, [](Rank& rank) {
    Floats data(3, static_cast<float>(rank.rank));
    GpuRank gpu(rank);
    const BufferList side = BufferList::single(data.data(), 3);
    if (rank.rank == 0) gpu.compute([] { std::this_thread::sleep_for(400ms); });
    gpu.issue(rank.rank == 1
                  ? Call({Op::kSend, DType::kFloat32}, side)
                  : Call({.op = Op::kRecv, .dtype = DType::kFloat32, .root = 1}, {}, side));
    gpu.group->flush();
    EXPECT_FALSE(gpu.control_group->failure());
    EXPECT_THAT(data, Each(1));
  });
}

TEST(DeviceGroup, AReceiveThatNobodySendsDoesNotHoldUpTheEnd) {
  std::latch flushed(2);
  run_ranks({}, [&](Rank& rank) {
    Floats data(3, static_cast<float>(rank.rank));
    GpuRank gpu(rank);
    const BufferList side = BufferList::single(data.data(), 3);
    const Call receive({.op = Op::kRecv, .dtype = DType::kFloat32, .root = 1}, {}, side);
    gpu.issue(rank.rank == 1 ? Call({Op::kSend, DType::kFloat32}, side) : receive);
    const auto unmatched = rank.rank == 0 ? gpu.issue(receive, true) : nullptr;
    gpu.group->flush();
    EXPECT_THAT(data, Each(1));
    EXPECT_FALSE(unmatched && unmatched->is_done());
    flushed.arrive_and_wait();
    gpu.control_group->abort();
    EXPECT_TRUE(!unmatched || unmatched->failure());
  });
}

TEST(DeviceGroup, ConnectingNcclHasADeadline) {
  run_ranks({.timeout = 500ms}, [](Rank& rank) {
    Floats data(3);
    GpuRank gpu(rank);
    const auto gone = std::make_shared<std::atomic<bool>>();
    gpu.device->before_connecting = [gone] {
      while (!*gone) std::this_thread::sleep_for(1ms);
      throw Error(ErrorKind::kSystem, "too late");
    };
    EXPECT_THAT(error_of([&] { gpu.issue(sum_of(data, 3)); }).what(),
                HasSubstr("timed out after 0.5 s in all_reduce"));
    *gone = true;
  });
}

}  // namespace
}  // namespace stretto::test
