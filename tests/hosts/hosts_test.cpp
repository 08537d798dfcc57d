#include <latch>
#include <thread>

#include "comm/group_access.h"
#include "support/testing.h"
#include "transport/net/transfers.h"

namespace stretto::test {
namespace {

void wait_for_failure(const Group& group) {
  while (!detail::GroupAccess::communicator(group).failure()) std::this_thread::sleep_for(5ms);
}

TEST(Hosts, MismatchesAreNamedAsOnOneHost) {
  const std::vector<std::function<void(Rank&)>> mistakes = {
      [](Rank& rank) {
        Floats data(rank.rank == 2 ? 3 : 100'000);
        rank.group.all_reduce(data, data);
      },
      [](Rank& rank) {
        Floats data(4);
        rank.rank == 1 ? rank.group.barrier() : rank.group.broadcast(data, rank.rank / 3);
      },
      [](Rank& rank) {
        Floats data(4);
        const std::vector<std::size_t> even(4, 1);
        const std::vector<std::size_t> uneven = {2, 0, 1, 1};
        rank.group.all_to_all(data, rank.rank == 3 ? uneven : even, data, even);
      },
      [](Rank& rank) {
        Floats data(rank.rank + 1);
        if (rank.rank == 0) rank.group.send(data, 3);
        if (rank.rank == 3) rank.group.recv(data, 0);
        rank.group.barrier();
      }};
  for (const auto& mistake : mistakes) {
    std::vector<std::string> messages(8);
    for (const int spread : {0, 1}) {
      run_ranks({.size = 4, .hosts = spread == 1 ? "a,a,b,b" : ""}, [&](Rank& rank) {
        messages[4 * spread + rank.rank] = message_of(ErrorKind::kMismatch, [&] { mistake(rank); });
      });
    }
    EXPECT_THAT(messages, Each(messages[0]));
  }
}

TEST(Hosts, AllRanksGetTheSameBits) {
  for (const std::size_t count : {3, 100, 5000}) {
    std::vector<Floats> results(6, Floats(count));
    run_ranks({.size = 6, .tiny = true, .hosts = "a,b,c,d,e,a"}, [&](Rank& rank) {
      Floats data(count);
      for (std::size_t i = 0; i < count; ++i)
        data[i] = 1 / static_cast<float>(i + 7 * rank.rank + 3);
      rank.group.all_reduce(data, results[rank.rank], ReduceOp::kAvg);
    });
    EXPECT_THAT(results, Each(results[0]));
  }
}

// On these numbers of hosts, a short message goes by halving and a long one round a ring.
TEST(Hosts, ManyHostsGetTheSumPlusTheirOwnResidual) {
  for (const int hosts : {5, 7, 8}) {
    const std::string names = a_host_each(hosts) + ",0";
    run_ranks({.size = hosts + 1, .tiny = true, .hosts = names.c_str()}, [&](Rank& rank) {
      for (const std::size_t count : {150, 10'001}) {
        std::vector<int> in = detail::iota(count);
        std::vector<int> out(count, rank.rank);
        std::vector<int> expected = in;
        for (int& value : expected) value = value * (hosts + 1) + (rank.rank % 2) * rank.rank;
        if (rank.rank % 2 == 1) {
          rank.group.all_reduce_add(in, out, out);
        } else {
          rank.group.all_reduce(in, out);
        }
        EXPECT_TRUE(out == expected);
      }
    });
  }
}

// An integer mean gathers all of a host's inputs into one message.
TEST(Hosts, AMessageLongerThanAChunkArrivesWhole) {
  run_ranks({.size = 4, .hosts = "a,a,a,b"}, [](Rank& rank) {
    std::vector<int> data = detail::iota(300'000);
    for (int& value : data) value += 2 * rank.rank - 3;
    rank.group.all_reduce(data, data, ReduceOp::kAvg);
    EXPECT_TRUE(data == detail::iota(data.size()));
  });
}

// A rank's segment for itself does not travel with the check, so only the others need be small.
TEST(Hosts, ARankKeepsALargeSegmentOfASmallAllToAll) {
  constexpr std::size_t kKept = 100'000;
  for (const char* hosts : {"a,b,c", "a,a,b"}) {
    run_ranks({.size = 3, .hosts = hosts}, [](Rank& rank) {
      std::vector<std::size_t> counts(3, 2);
      counts[rank.rank] = kKept;
      std::vector<int> in;
      std::vector<int> expected;
      for (int peer = 0; peer < 3; ++peer) {
        in.insert(in.end(), counts[peer], 10 * rank.rank + peer);
        expected.insert(expected.end(), counts[peer], 10 * peer + rank.rank);
      }
      std::vector<int> out(in.size(), -1);
      rank.group.all_to_all(in, counts, out, counts);
      EXPECT_TRUE(out == expected);
    });
  }
}

TEST(Hosts, ASmallReduceScatterMayOverwriteItsOwnSegment) {
  for (const char* hosts : {"a,b,c", "a,a,b"}) {
    run_ranks({.size = 3, .hosts = hosts}, [](Rank& rank) {
      std::vector<int> data = detail::iota(6);
      for (int& value : data) value += 100 * rank.rank;
      const std::span<int> own = std::span(data).subspan(2 * rank.rank, 2);
      rank.group.reduce_scatter(data, own);
      EXPECT_THAT(own, ElementsAre(300 + 6 * rank.rank, 303 + 6 * rank.rank));
    });
  }
}

TEST(Hosts, AnAbsentRankIsNamedByThoseWhoOnlyWaitForItsHost) {
  run_ranks({.size = 4, .timeout = 600ms, .hosts = "a,a,b,b"}, [](Rank& rank) {
    count_ranks(rank.group);
    if (rank.rank == 3) return wait_for_failure(rank.group);
    if (rank.rank == 2) std::this_thread::sleep_for(300ms);
    EXPECT_THAT(message_of(ErrorKind::kTimeout, [&] { rank.group.barrier(); }),
                AllOf(HasSubstr("in barrier() waiting for rank 3. Rank 3 (pid"),
                      HasSubstr("all_reduce(float32[1], sum) as call 1 of \"world\"")));
  });
}

TEST(Hosts, ACutLinkNamesTheHosts) {
  std::latch cut(3);
  run_ranks({.size = 3, .timeout = 500ms, .hosts = "a,a,b"}, [&](Rank& rank) {
    cut.arrive_and_wait();
    for (const int other : {0, 1}) rank.wires->cut(other, 2);
    EXPECT_THAT(message_of(ErrorKind::kTimeout, [&] { rank.group.barrier(); }),
                AllOf(HasSubstr("host \"a\" (ranks 0-1)"), HasSubstr("host \"b\" (rank 2)"),
                      HasSubstr("the link is cut")));
  });
}

TEST(Hosts, SendsCountAsDoneOnlyInOrder) {
  detail::Transfers transfers;
  for (const int number : {1, 2, 3, 4}) EXPECT_EQ(transfers.begin_send(10), number);
  transfers.end_send(2, 10, true);
  transfers.end_send(4, 10, true);
  EXPECT_EQ(transfers.sent_in_order(), 0);
  transfers.end_send(1, 10, true);
  transfers.end_send(3, 10, false);
  EXPECT_EQ(transfers.sent_in_order(), 2);
  EXPECT_EQ(transfers.unsent_bytes(), 0);
}

TEST(Hosts, ALostRankIsNamedAndOtherGroupsGoOn) {
  std::latch met(4);
  std::latch over(4);
  run_ranks({.size = 4, .hosts = "a,a,b,c"}, [&](Rank& rank) {
    met.arrive_and_wait();
    if (rank.rank == 3) {
      rank.wires->drop(3);
    } else {
      EXPECT_THAT(message_of(ErrorKind::kRankLost, [&] { rank.group.barrier(); }),
                  HasSubstr("rank 3 died"));
      Group survivors = rank.group.subgroup({2, 0, 1}, "survivors");
      EXPECT_EQ(count_ranks(survivors), 3);
    }
    over.arrive_and_wait();
  });
}

TEST(Hosts, ASetUpThatTimedOutCanBeTriedAgain) {
  std::latch given_up(2);
  std::latch failed(3);
  run_ranks({.size = 3, .timeout = 500ms, .hosts = "a,a,b"}, [&](Rank& rank) {
    if (rank.rank == 1) given_up.wait();
    EXPECT_THROW(rank.group.subgroup({0, 1, 2}, "again"), Error);
    if (rank.rank != 1) given_up.count_down();
    failed.arrive_and_wait();
    // The short timeout would fail this one too if the machine stalled.
    Group second = detail::GroupAccess::wrap(
        detail::GroupAccess::communicator(rank.group).subgroup({0, 1, 2}, {.name = "again"}));
    EXPECT_EQ(count_ranks(second), 3);
  });
}

TEST(Hosts, ARankThatIsLostAfterItsPartFailsNobody) {
  std::latch over(3);
  run_ranks({.size = 3, .hosts = "a,b,c"}, [&](Rank& rank) {
    std::vector<std::size_t> counts(3);
    if (rank.rank < 2) counts[1 - rank.rank] = 20'000'000;
    const Floats in(counts[0] + counts[1], static_cast<float>(rank.rank));
    Floats out(in.size());
    rank.group.all_to_all(in, counts, out, counts);
    if (rank.rank == 2) rank.wires->drop(2);
    EXPECT_EQ(std::ranges::count(out, 1 - rank.rank), out.size());
    over.arrive_and_wait();
  });
}

TEST(Hosts, ASendOutlivesItsSenderWhoseLeavingIsNamed) {
  run_ranks({.size = 2, .tiny = true, .hosts = "a,b"}, [](Rank& rank) {
    Floats data(8, static_cast<float>(rank.rank));
    if (rank.rank == 1) {
      rank.group.send(data, 0);
      return;
    }
    std::this_thread::sleep_for(100ms);
    rank.group.recv(data, 1);
    EXPECT_THAT(data, Each(1));
    EXPECT_THAT(message_of(ErrorKind::kRankLost, [&] { rank.group.recv(data, 1); }),
                HasSubstr("rank 1 left the group"));
  });
}

}  // namespace
}  // namespace stretto::test
