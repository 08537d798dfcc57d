#include <future>
#include <latch>

#include "comm/group_access.h"
#include "sched/host_work.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::await_event;
using detail::intern_stream;
using detail::record_event;
using detail::run_on_host;

TEST(Streams, MatchByNameWhateverTheThreadsAndTheirOrder) {
  run_ranks({.size = 3, .tiny = true, .single_threaded = false}, [](Rank& rank) {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&rank, number = (i + rank.rank) % 4] {
        const Stream::Scope scope(Stream(cat("stream ", number)));
        for (int call = 0; call < 50; ++call) {
          std::vector<int> data(call * 3 + number, number);
          rank.group.all_reduce(data, data, {}, {.async = call % 2 == 0, .owner = nullptr}).wait();
          ASSERT_THAT(data, Each(3 * number));
        }
      });
    }
  });
}

TEST(Streams, OrderCallsOfSeveralGroupsAndThenASend) {
  run_ranks({}, [](Rank& rank) {
    Group other = rank.group.subgroup({1, 0}, "other");
    if (rank.rank == 1) std::this_thread::sleep_for(20ms);
    const Stream::Scope scope(Stream("s"));
    Floats data(100000, 1);
    Floats received(data.size());
    for (int i = 0; i < 4; ++i)
      (i % 2 == 0 ? rank.group : other).all_reduce(data, data, {}, async());
    const Work send = rank.group.send(data, 1 - rank.rank, 0, async());
    rank.group.recv(received, 1 - rank.rank);
    send.wait();
    EXPECT_EQ(std::ranges::count(received, 16), received.size());
  });
}

TEST(Streams, ThreadsThatShareALaneTakeTurns) {
  run_ranks({.single_threaded = false}, [](Rank& rank) {
    const auto count = [&] {
      for (int call = 0; call < 1000; ++call) ASSERT_EQ(count_ranks(rank.group), 2);
    };
    const std::jthread second(count);
    count();
  });
}

TEST(Streams, ScopesNestAndBelongToOneThread) {
  const Stream::Scope outer(Stream("outer"));
  {
    const Stream::Scope inner(Stream("inner"));
    EXPECT_EQ(Stream::current(), Stream("inner"));
    EXPECT_EQ(std::async(std::launch::async, Stream::current).get(), std::nullopt);
  }
  EXPECT_EQ(Stream::current(), Stream("outer"));
  EXPECT_THAT(message_of(ErrorKind::kInvalidArgument, [] { const Stream nameless(""); }),
              HasSubstr("1 to 200"));
}

TEST(HostWork, RunsBetweenCallsAndAfterAnotherStreamsEvent) {
  run_ranks({}, [](Rank& rank) {
    const auto first = intern_stream("first");
    const auto second = intern_stream("second");
    Floats data = {0};
    run_on_host(rank.runtime, first, [&] {
      std::this_thread::sleep_for(20ms);
      data[0] = 1;
    });
    const Stream::Scope scope(Stream("first"));
    rank.group.all_reduce(data, data, {}, async());
    await_event(rank.runtime, second, record_event(rank.runtime, first));
    run_on_host(rank.runtime, second, [&] { data[0] *= 10; })->wait();
    EXPECT_THAT(data, ElementsAre(20));
  });
}

TEST(HostWork, AnErrorTravelsAlongEventsToThePeersAndEndsAtTheWait) {
  run_ranks({}, [](Rank& rank) {
    const auto first = intern_stream("first");
    const auto second = intern_stream("second");
    Group other = rank.group.subgroup({0, 1}, "other");
    bool ran = false;
    run_on_host(rank.runtime, first, [&] {
      if (rank.rank == 1) throw std::runtime_error("id 12 is out of range");
    });
    await_event(rank.runtime, second, record_event(rank.runtime, first));
    run_on_host(rank.runtime, second, [&] { ran = true; });
    const Stream::Scope scope(Stream("second"));
    EXPECT_THAT(error_of([&] { rank.group.barrier(); }).what(),
                HasSubstr("rank 1 gave up: id 12 is out of range"));
    EXPECT_EQ(count_ranks(other), 2);
    EXPECT_EQ(ran, rank.rank == 0);
  });
}

TEST(HostWork, AFailedCallSkipsTheWorkBehindItButNotOtherGroups) {
  run_ranks({}, [](Rank& rank) {
    Group other = rank.group.subgroup({0, 1}, "other");
    const Stream::Scope scope(Stream("s"));
    Floats data(1 + rank.rank);
    rank.group.all_reduce(data, data, {}, async());
    EXPECT_EQ(count_ranks(other), 2);
    const auto update = run_on_host(rank.runtime, intern_stream("s"), [] { ADD_FAILURE(); });
    EXPECT_THAT(message_of(ErrorKind::kMismatch, [&] { update->wait(); }), HasSubstr("float32[2]"));
  });
}

TEST(HostWork, ThePoolGrowsWhenAllItsThreadsAreBlocked) {
  run_ranks({.size = 1}, [](Rank& rank) {
    constexpr int kStreams = 9;
    std::latch all(kStreams);
    std::vector<std::shared_ptr<detail::Task>> tasks;
    tasks.reserve(kStreams);
    for (int i = 0; i < kStreams; ++i) {
      tasks.push_back(
          run_on_host(rank.runtime, intern_stream(cat(i)), [&] { all.arrive_and_wait(); }));
    }
    for (const auto& task : tasks) EXPECT_NO_THROW(task->wait());
  });
}

TEST(Callbacks, IssueTheirCallsInTheSameOrderWhetherTheyRunAtOnceOrLater) {
  run_ranks({.single_threaded = false}, [](Rank& rank) {
    auto& communicator = detail::GroupAccess::communicator(rank.group);
    constexpr int kBuckets = 40;
    std::latch finished(kBuckets);
    for (int bucket = 0; bucket < kBuckets; ++bucket) {
      if (bucket % 7 == rank.rank * 3) std::this_thread::sleep_for(3ms);
      const auto task =
          communicator.submit(detail::TaskKind::kCollective,
                              std::make_unique<detail::SingleCall>(detail::Call(), 2, nullptr));
      const auto callback = [&, bucket] {
        std::vector<int> data = {bucket};
        rank.group.all_reduce(data, data);
        EXPECT_THAT(data, ElementsAre(2 * bucket));
        finished.count_down();
      };
      if (!task->on_done(callback, true)) callback();
    }
    finished.wait();
  });
}

TEST(Ownership, EndsAtTheWaitOrElseAtTheNextCall) {
  run_ranks({}, [](Rank& rank) {
    auto data = std::make_shared<Floats>(100000);
    std::weak_ptr<Floats> watcher = data;
    Buffer buffer = *data;
    const Work waited = rank.group.broadcast(buffer, 0, async(std::move(data)));
    waited.wait();
    EXPECT_TRUE(watcher.expired());

    watcher = data = std::make_shared<Floats>(100000);
    buffer = *data;
    const Work unwaited = rank.group.broadcast(buffer, 0, async(std::move(data)));
    while (!unwaited.done()) std::this_thread::yield();
    EXPECT_FALSE(watcher.expired());
    rank.group.barrier();
    EXPECT_TRUE(watcher.expired());
  });
}

}  // namespace
}  // namespace stretto::test
