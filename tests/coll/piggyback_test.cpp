// Small calls that have queued up share rounds, and still behave as calls of their own.
#include <latch>

#include "sched/host_work.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

std::uint64_t rounds_of(Group& group) { return channel_of(group).rounds(); }

// Runs `issue` on every rank while its queue is held up, so that all of its calls wait in line.
class HeldQueues {
 public:
  explicit HeldQueues(int size) : issued_(size) {}

  void run(Rank& rank, const std::function<void()>& issue) {
    detail::run_on_host(rank.runtime, detail::intern_stream("held"), [this] { issued_.wait(); });
    const Stream::Scope scope(Stream("held"));
    issue();
    issued_.count_down();
  }

  static std::uint64_t rounds(Rank& rank) {
    const Stream::Scope scope(Stream("held"));
    return rounds_of(rank.group);
  }

 private:
  std::latch issued_;
};

class Piggyback : public testing::TestWithParam<int> {};

TEST_P(Piggyback, ManyKindsOfCallsGiveTheirOwnResults) {
  const int size = GetParam();
  HeldQueues queues(size);
  run_ranks({.size = size, .single_threaded = false}, [&](Rank& rank) {
    constexpr int kCalls = 200;
    const auto own = static_cast<float>(rank.rank);
    const float sum_of_ranks = static_cast<float>(size * (size - 1)) / 2;
    std::vector<Floats> in(kCalls);
    std::vector<Floats> out(kCalls);
    std::vector<Floats> expected(kCalls);
    std::vector<Work> works;
    queues.run(rank, [&] {
      for (int i = 0; i < kCalls; ++i) {
        const std::size_t count = 1 + i % 37;
        const auto number = static_cast<float>(i);
        const int root = i % size;
        const float sum = sum_of_ranks + number * static_cast<float>(size);
        in[i].assign(count, own + number);
        out[i].assign(count, -1);
        expected[i].assign(count, sum);
        if (i % 5 == 0) {
          works.push_back(rank.group.all_reduce(in[i], out[i], {}, async()));
        } else if (i % 5 == 1) {
          works.push_back(rank.group.reduce(in[i], out[i], root, {}, async()));
          if (root != rank.rank) expected[i] = Floats(count, -1);
        } else if (i % 5 == 2) {
          out[i] = in[i];
          expected[i].assign(count, static_cast<float>(root) + number);
          works.push_back(rank.group.broadcast(out[i], root, async()));
        } else if (i % 5 == 3) {
          expected[i].clear();
          for (int peer = 0; peer < size; ++peer) {
            expected[i].insert(expected[i].end(), count, static_cast<float>(peer) + number);
          }
          out[i].resize(count * size);
          works.push_back(rank.group.all_gather(in[i], out[i], async()));
        } else {
          for (int peer = 1; peer < size; ++peer) {
            in[i].insert(in[i].end(), count, own + number + static_cast<float>(peer));
          }
          expected[i].assign(count, sum + own * static_cast<float>(size));
          works.push_back(rank.group.reduce_scatter(in[i], out[i], {}, async()));
        }
      }
    });
    for (const Work& work : works) work.wait();
    EXPECT_EQ(out, expected);
    EXPECT_LT(HeldQueues::rounds(rank), kCalls / 10);
  });
}

TEST_P(Piggyback, ACallSeesTheResultOfTheOneBefore) {
  const int size = GetParam();
  HeldQueues queues(size);
  run_ranks({.size = size, .single_threaded = false}, [&](Rank& rank) {
    std::vector<std::vector<int>> others(8, {1});
    std::vector<int> chained = {1, 1, 1};
    const std::span last_two = std::span(chained).subspan(1);
    Work last;
    queues.run(rank, [&] {
      for (std::vector<int>& other : others) {
        rank.group.all_reduce(other, other, {}, async());
        if (&other == &others[2]) rank.group.all_reduce(chained, chained, {}, async());
        if (&other >= &others[6]) last = rank.group.all_reduce(last_two, last_two, {}, async());
      }
    });
    last.wait();
    EXPECT_THAT(others, Each(ElementsAre(size)));
    EXPECT_THAT(chained, ElementsAre(size, size * size * size, size * size * size));
  });
}

TEST_P(Piggyback, ACallSeesTheHostWorkBeforeIt) {
  const int size = GetParam();
  HeldQueues queues(size);
  run_ranks({.size = size, .single_threaded = false}, [&](Rank& rank) {
    std::vector<int> first = {1};
    std::vector<int> second = {1};
    Work last;
    queues.run(rank, [&] {
      rank.group.all_reduce(first, first, {}, async());
      detail::run_on_host(rank.runtime, detail::current_stream(), [&] { second[0] = 10; });
      last = rank.group.all_reduce(second, second, {}, async());
    });
    last.wait();
    EXPECT_THAT(second, ElementsAre(10 * size));
  });
}

TEST_P(Piggyback, AMismatchIsReportedForItsOwnCallAndTheEarlierOnesSucceed) {
  const int size = GetParam();
  HeldQueues queues(size);
  run_ranks({.size = size, .single_threaded = false}, [&](Rank& rank) {
    std::vector<Floats> data(20, Floats(4, 1));
    if (rank.rank == 1) data[11].push_back(1);
    std::vector<Work> works;
    queues.run(rank, [&] {
      for (Floats& each : data) works.push_back(rank.group.all_reduce(each, each, {}, async()));
    });
    for (int i = 0; i < 11; ++i) {
      works[i].wait();
      EXPECT_THAT(data[i], Each(size));
    }
    EXPECT_THAT(message_of(ErrorKind::kMismatch, [&] { works[11].wait(); }),
                AllOf(HasSubstr("call 12:"), HasSubstr("float32[5]"), HasSubstr("float32[4]")));
    for (int i = 11; i < 20; ++i) {
      EXPECT_THROW(works[i].wait(), Error);
      EXPECT_THAT(data[i], Each(1));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Sizes, Piggyback, testing::Values(2, 3, 5));

TEST(PiggybackOffer, IsNotTakenByARankThatMakesItsCallsOneByOne) {
  std::latch issued(1);
  run_ranks({}, [&](Rank& rank) {
    std::vector<Floats> data(50, Floats(20, 1));
    const std::uint64_t before = rounds_of(rank.group);
    if (rank.rank == 1) issued.wait();
    Work last;
    for (Floats& each : data) {
      last = rank.group.all_reduce(each, each, {}, rank.rank == 0 ? async() : Launch());
    }
    if (rank.rank == 0) issued.count_down();
    last.wait();
    EXPECT_THAT(data, Each(Each(2)));
    EXPECT_EQ(rounds_of(rank.group) - before, data.size());
  });
}

}  // namespace
}  // namespace stretto::test
