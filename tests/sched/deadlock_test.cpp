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
    if (rank.rank == 2) return static_cast<void>(pair.barrier());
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
