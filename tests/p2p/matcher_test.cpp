#include <latch>
#include <set>

#include "support/testing.h"

namespace stretto::test {
namespace {

TEST(Matcher, TagsMatchInAnyOrderThoughThePipeIsFull) {
  run_ranks({.tiny = true}, [](Rank& rank) {
    constexpr int kMessages = 300;
    std::vector<std::vector<int>> messages;
    std::vector<Work> sends;
    for (int tag = 0; tag < kMessages; ++tag) {
      const auto& data = messages.emplace_back(tag, tag + rank.rank);
      sends.push_back(rank.group.send(data, 1 - rank.rank, tag, async()));
    }
    for (int tag = kMessages - 1; tag >= 0; --tag) {
      std::vector<int> data(tag);
      rank.group.recv(data, 1 - rank.rank, tag);
      ASSERT_THAT(data, Each(tag + 1 - rank.rank));
    }
    for (const Work& send : sends) send.wait();
  });
}

TEST(Matcher, AnySourceReportsTheSenderAndKeepsEachSendersOrder) {
  run_ranks({.size = 4}, [](Rank& rank) {
    std::array<int, 4> next{};
    for (int i = 0; i < (rank.rank == 0 ? 600 : 200); ++i) {
      std::array message = {rank.rank, i};
      if (rank.rank > 0) {
        rank.group.send(message, 0);
      } else {
        const int source = rank.group.recv(message).source();
        ASSERT_THAT(message, ElementsAre(source, next.at(source)++));
      }
    }
  });
}

TEST(Matcher, TransfersNeitherWaitForCollectivesNorHoldThemUp) {
  run_ranks({}, [](Rank& rank) {
    Floats data(100000, static_cast<float>(rank.rank));
    if (rank.rank == 0) {
      const Work barrier = rank.group.barrier(async());
      rank.group.send(data, 1);
      barrier.wait();
      const Work receive = rank.group.recv(data, 1, 0, async());
      rank.group.barrier();
      receive.wait();
    } else {
      rank.group.recv(data, 0);
      rank.group.barrier();
      rank.group.barrier();
      rank.group.send(data, 0);
    }
    EXPECT_EQ(std::ranges::count(data, 0), data.size());
  });
}

TEST(Matcher, AReceiveThatNobodyAwaitsOutlivesTheTimeoutAndItsPeer) {
  std::latch peer_left(1);
  run_ranks({.size = 3, .timeout = 2s}, [&](Rank& rank) {
    Floats data(1);
    if (rank.rank == 2) {
      {
        const Group leaving = std::move(rank.group);
      }
      return peer_left.count_down();
    }
    const Work unwanted = rank.group.recv(data, 2, 0, async());
    peer_left.wait();
    std::this_thread::sleep_for(2300ms);
    Floats value = {static_cast<float>(rank.rank + 5)};
    rank.rank == 0 ? rank.group.send(value, 1) : rank.group.recv(value, 0);
    EXPECT_THAT(value, ElementsAre(5));
    {
      const Group closing = std::move(rank.group);
    }
    EXPECT_THAT(message_of(ErrorKind::kAborted, [&] { unwanted.wait(); }), HasSubstr("destroyed"));
  });
}

TEST(Matcher, ASendIsDeliveredAfterItsSenderHasLeftButAnUnfinishedOneIsAnError) {
  std::latch sender_left(1);
  run_ranks({}, [&](Rank& rank) {
    Floats small(1000, rank.rank == 0 ? 3 : 0);
    Floats large(1000000);
    if (rank.rank == 0) {
      rank.group.send(small, 1);
      rank.group.send(large, 1, 0, async());
      {
        const Group leaving = std::move(rank.group);
      }
      return sender_left.count_down();
    }
    sender_left.wait();
    rank.group.recv(small, 0);
    EXPECT_THAT(small, Each(3));
    EXPECT_THAT(
        message_of(ErrorKind::kRankLost, [&] { rank.group.recv(large, 0); }),
        HasSubstr("rank 0 left the group, so recv(float32[1000000], from rank 0, tag 0) cannot"));
  });
}

TEST(Matcher, ABufferThatItsSenderGotBackIsNotTakenForTheMessage) {
  std::latch reused(1);
  run_ranks({}, [&](Rank& rank) {
    constexpr std::size_t kCount = 2000000;
    const auto memory = rank.shared_memory(kCount * sizeof(float));
    const Buffer data(static_cast<float*>(memory.get()), kCount);
    if (rank.rank == 0) {
      rank.group.send(data, 1, 0, async());
      {
        const Group leaving = std::move(rank.group);
      }
      return reused.count_down();
    }
    reused.wait();
    EXPECT_THAT(message_of(ErrorKind::kRankLost, [&] { rank.group.recv(data, 0); }),
                HasSubstr("rank 0 left"));
  });
}

}  // namespace
}  // namespace stretto::test
