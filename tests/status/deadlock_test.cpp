#include <latch>

#include "support/testing.h"

namespace stretto::test {
namespace {

TEST(Deadlock, OfTwoGroupsEnteredInOppositeOrdersIsSpelledOutOnBothRanks) {
  run_ranks({}, [](Rank& rank) {
    Group a = rank.group.subgroup({0, 1}, "a");
    Group b = rank.group.subgroup({0, 1}, "b");
    EXPECT_THAT(message_of(ErrorKind::kDeadlock, [&] { (rank.rank == 0 ? a : b).barrier(); }),
                HasSubstr("deadlock: rank 0 waits in group \"a\", call 1: barrier(), for rank 1; "
                          "rank 1 waits in group \"b\", call 1: barrier(), for rank 0"));
    EXPECT_EQ(count_ranks(rank.group), 2);
  });
}

TEST(Deadlock, OfStreamsIsFoundThroughAsynchronousCalls) {
  run_ranks({}, [](Rank& rank) {
    const Stream::Scope scope(Stream(rank.rank == 0 ? "x" : "y"));
    rank.group.barrier(async());
    EXPECT_THAT(message_of(ErrorKind::kDeadlock, [&] { rank.group.barrier(async()).wait(); }),
                AllOf(HasSubstr("stream \"x\", call 1"), HasSubstr("stream \"y\", call 1")));
  });
}

TEST(Deadlock, OfARingOfReceivesIsFoundAtAnyLength) {
  for (const int size : {1, 2, 5}) {
    run_ranks({.size = size}, [&](Rank& rank) {
      Floats data(1);
      EXPECT_THAT(
          message_of(ErrorKind::kDeadlock, [&] { rank.group.recv(data, (rank.rank + 1) % size); }),
          HasSubstr(cat("rank ", size - 1,
                        " waits in group \"world\", point-to-point call 1: "
                        "recv(float32[1], from rank 0, tag 0), for rank 0")));
    });
  }
}

TEST(Deadlock, OfARingOfReceivesIsFoundAcrossHosts) {
  for (const char* hosts : {"a,a,a,b,b,b", "a,b,c,d,e,f"}) {
    run_ranks({.size = 6, .hosts = hosts}, [&](Rank& rank) {
      Floats data(1);
      EXPECT_THAT(
          message_of(ErrorKind::kDeadlock, [&] { rank.group.recv(data, (rank.rank + 1) % 6); }),
          AllOf(HasSubstr("rank 5 waits in"), HasSubstr("called from deadlock_test.cpp:")));
    });
  }
}

// Each call awaits another set of ranks, so that no two of them can be published as one.
TEST(Deadlock, IsFoundWithCallsInFlightOnEverySubsetOfTheRanks) {
  constexpr int kSize = 6;
  std::latch over(kSize);
  run_ranks({.size = kSize}, [&](Rank& rank) {
    std::vector<Group> groups;
    for (unsigned subset = 3; subset < 1U << kSize; subset += 4) {
      std::vector<int> ranks = detail::iota(kSize);
      std::erase_if(ranks, [&](int member) { return (subset >> member & 1) == 0; });
      if (std::ranges::count(ranks, rank.rank) > 0) {
        groups.push_back(rank.group.subgroup(ranks, cat(subset)));
      }
    }
    Floats data(1);
    std::vector<Work> barriers;
    if (rank.rank == 0) {
      for (Group& group : groups) barriers.push_back(group.barrier(async()));
    }
    const auto wait = [&] {
      if (rank.rank == 0) barriers[0].wait();
      if (rank.rank == 1) rank.group.recv(data, 0);
    };
    if (rank.rank < 2) {
      EXPECT_THAT(message_of(ErrorKind::kDeadlock, wait),
                  HasSubstr("rank 0 waits in group \"3\", call 1: barrier(), for rank 1; rank 1"));
    }
    over.arrive_and_wait();
    for (Group& group : groups) group.abort();
  });
}

TEST(Deadlock, IsOnlyPrintedWhileAnotherThreadMayBreakIt) {
  testing::internal::CaptureStderr();
  run_ranks({.single_threaded = false}, [](Rank& rank) {
    Floats data = {static_cast<float>(rank.rank)};
    const std::jthread rescuer([&] {
      std::this_thread::sleep_for(5s);
      const Floats value = {7};
      rank.group.send(value, 1 - rank.rank);
    });
    rank.group.recv(data, 1 - rank.rank);
    EXPECT_THAT(data, ElementsAre(7));
  });
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("deadlock, unless another thread"));
}

TEST(Deadlock, ThatNoThreadBreaksIsInTheTimeoutsMessage) {
  run_ranks({.timeout = 6s, .single_threaded = false}, [](Rank& rank) {
    Floats data(1);
    EXPECT_THAT(message_of(ErrorKind::kTimeout, [&] { rank.group.recv(data, 1 - rank.rank); }),
                HasSubstr("It is in a deadlock: rank 0 waits in"));
  });
}

TEST(Deadlock, IsNotClaimedWhileAQueuedCallAwaitsASlowRankOutsideTheRing) {
  run_ranks({.size = 3}, [](Rank& rank) {
    const Stream::Scope scope(Stream("s"));
    Floats data = {1};
    if (rank.rank == 0) {
      rank.group.recv(data, 1);
      rank.group.send(data, 1);
      return;
    }
    Group pair = rank.group.subgroup({1, 2}, "pair");
    if (rank.rank == 2) std::this_thread::sleep_for(1500ms);
    pair.all_reduce(data, data, {}, async());
    if (rank.rank == 2) {
      pair.barrier();
      return;
    }
    rank.group.send(data, 0, 0, async());
    Floats answer(1);
    std::optional<Stream::Scope> other(Stream("t"));
    rank.group.recv(answer, 0);
    other.reset();
    pair.barrier();
    EXPECT_THAT(answer, ElementsAre(2));
  });
}

TEST(Deadlock, IsNotClaimedWhileAnySourceCanStillSend) {
  run_ranks({.size = 3}, [](Rank& rank) {
    Floats data(1);
    if (rank.rank == 2) std::this_thread::sleep_for(1500ms);
    if (rank.rank == 0) {
      EXPECT_EQ(rank.group.recv(data).source(), 2);
    }
    rank.rank == 1 ? rank.group.recv(data, 0) : rank.group.send(data, rank.rank == 0 ? 1 : 0);
  });
}

}  // namespace
}  // namespace stretto::test
