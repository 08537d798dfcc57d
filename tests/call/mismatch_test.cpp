#include "support/testing.h"

namespace stretto::test {
namespace {

// Every rank must raise this message, leave its output alone, and then refuse further calls.
void expect_mismatch(int size, const std::string& expected,
                     const std::function<void(Group&, Floats&, const Launch&)>& call) {
  for (const bool asynchronous : {false, true}) {
    run_ranks({.size = size}, [&](Rank& rank) {
      rank.group.barrier();
      Floats data(100000, 1);
      const Launch launch = {.async = asynchronous, .owner = nullptr};
      EXPECT_EQ(first_line_of(ErrorKind::kMismatch, [&] { call(rank.group, data, launch); }),
                "group \"world\", call 2: " + expected);
      EXPECT_EQ(std::ranges::count(data, 1), data.size());
      EXPECT_THAT(error_of([&] { rank.group.barrier(); }).what(), HasSubstr(expected));
    });
  }
}

TEST(Mismatch, OfCountsNamesTheMinorityFirst) {
  for (const std::size_t odd : {0, 300, 100000}) {
    expect_mismatch(4,
                    cat("rank 1 called all_reduce(float32[", odd,
                        "], sum), but ranks 0, 2-3 called all_reduce(float32[512], sum)"),
                    [&](Group& group, Floats& data, const Launch& launch) {
                      const Buffer part(data.data(), group.rank() == 1 ? odd : 512);
                      group.all_reduce(part, part, {}, launch).wait();
                    });
  }
}

TEST(Mismatch, OfOperationDTypeAndReductionListsEveryParty) {
  expect_mismatch(
      4,
      "rank 0 called barrier(), rank 1 called all_reduce(float16[4], sum), rank 2 called "
      "all_reduce(bfloat16[4], sum), but rank 3 called all_reduce(bfloat16[4], max)",
      [](Group& group, Floats& data, const Launch& launch) {
        const Buffer part(data.data(), 4, group.rank() == 1 ? DType::kFloat16 : DType::kBFloat16);
        const ReduceOp op = group.rank() == 3 ? ReduceOp::kMax : ReduceOp::kSum;
        (group.rank() == 0 ? group.barrier(launch) : group.all_reduce(part, part, op, launch))
            .wait();
      });
}

TEST(Mismatch, OfRootsReachesTheRootsToo) {
  expect_mismatch(2,
                  "rank 0 called broadcast(float32[3], root 0), but rank 1 called "
                  "broadcast(float32[3], root 1)",
                  [](Group& group, Floats& data, const Launch& launch) {
                    group.broadcast({data.data(), 3}, group.rank(), launch).wait();
                  });
}

TEST(Mismatch, OfSplitsNamesThePairOnEveryRank) {
  expect_mismatch(
      3,
      "the sizes in all_to_all disagree: rank 1 sends 2 elements to rank 2, but rank 2 expects 5",
      [](Group& group, Floats& data, const Launch& launch) {
        const Floats in(6, 7);
        const std::vector<std::size_t> twos = {2, 2, 2};
        const std::vector<std::size_t> odd = {2, 5, 2};
        if (group.rank() == 2) {
          group.all_to_all(in, twos, {data.data(), 9}, odd, launch).wait();
        } else {
          group.all_to_all(in, {data.data(), 6}, launch).wait();
        }
      });
}

TEST(Mismatch, OfAGathersCountIsNamed) {
  expect_mismatch(
      2, "the sizes in gather disagree: rank 1 sends 4 elements to rank 0, but rank 0 expects 3",
      [](Group& group, Floats& data, const Launch& launch) {
        const Floats in(3 + group.rank(), 7);
        group.gather(in, {data.data(), 6}, 0, launch).wait();
      });
}

TEST(Mismatch, OfAReceiveReachesTheSenderByItsNextCall) {
  for (const std::size_t count : {3, 100000}) {
    run_ranks({}, [&](Rank& rank) {
      Floats data(count + rank.rank, 1.0F + static_cast<float>(rank.rank));
      const auto exchange = [&] {
        rank.rank == 0 ? rank.group.send(data, 1, 9) : rank.group.recv(data, 0, 9);
        rank.group.barrier();
      };
      EXPECT_EQ(first_line_of(ErrorKind::kMismatch, exchange),
                cat("group \"world\", point-to-point call 1: rank 1 called recv(float32[",
                    count + 1, "], from rank 0, tag 9), but rank 0 called send(float32[", count,
                    "], to rank 1, tag 9)"));
      EXPECT_EQ(std::ranges::count(data, 1 + rank.rank), data.size());
    });
  }
}

TEST(Mismatch, InASubgroupUsesGlobalRanksAndSparesOtherGroups) {
  run_ranks({.size = 3}, [](Rank& rank) {
    if (rank.rank > 0) {
      Group pair = rank.group.subgroup({2, 1}, "dp");
      Floats data(rank.rank);
      EXPECT_EQ(
          first_line_of(ErrorKind::kMismatch, [&] { pair.broadcast(data, 0); }),
          "group \"dp\", call 1: rank 2 called broadcast(float32[2], root 2), but rank 1 called "
          "broadcast(float32[1], root 2)");
    }
    EXPECT_EQ(count_ranks(rank.group), 3);
  });
}

TEST(Mismatch, TheSwitchLetsEqualSizesMoveButNotBeSummed) {
  const Setting loose("STRETTO_LOOSE_DTYPES", "1");
  run_ranks({}, [](Rank& rank) {
    int value = rank.rank == 0 ? 5 : 0;
    const Buffer data(&value, 1, rank.rank == 0 ? DType::kInt32 : DType::kFloat32);
    rank.group.broadcast(data, 0);
    value += rank.rank;
    rank.rank == 1 ? rank.group.send(data, 0) : rank.group.recv(data, 1);
    EXPECT_EQ(value, 6);
    EXPECT_THAT(message_of(ErrorKind::kMismatch, [&] { rank.group.all_reduce(data, data); }),
                HasSubstr("int32"));
  });
}

}  // namespace
}  // namespace stretto::test
