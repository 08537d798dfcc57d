#include <random>

#include "comm/group_access.h"
#include "support/testing.h"
#include "transport/shm/channel.h"

namespace stretto::test {
namespace {

TEST(Arguments, ThatAreBadAreQuotedAndLeaveTheGroupUsable) {
  run_ranks({}, [](Rank& rank) {
    Group& group = rank.group;
    Floats three(3);
    Floats four(4);
    std::vector<int> integers(4);
    const std::vector<std::size_t> splits = {1, 2};
    const std::vector<std::pair<std::string, std::function<void()>>> cases = {
        {"root 2 is out of range", [&] { group.broadcast(four, 2); }},
        {"root -1 is out of range", [&] { group.reduce(four, four, -1, {}, async()); }},
        {"peer -1 is out of range", [&] { group.send(four, kAnySource); }},
        {"tag -3 is negative", [&] { group.recv(four, kAnySource, -3); }},
        {"bxor is not defined for float32",
         [&] { group.all_reduce(four, four, ReduceOp::kBitXor); }},
        {"out is float32[3], but must be float32[4]", [&] { group.all_reduce(four, three); }},
        {"residual is int32[4]", [&] { group.all_reduce_add(four, integers, four); }},
        {"must be float32[6]", [&] { group.all_gather(three, four); }},
        {"3 elements do not divide", [&] { group.all_to_all(three, three); }},
        {"in_counts add up to 3, but in has 4",
         [&] { group.all_to_all(four, splits, three, splits); }},
        {"data is null", [&] { group.broadcast({nullptr, 1, DType::kInt8}, 0); }},
        {"rank 0 is listed twice", [&] { group.subgroup({0, 0}, "twice"); }},
        {"not one of its members", [&] { group.subgroup({}, "none"); }},
    };
    for (const auto& [expected, call] : cases) {
      if (rank.rank != 0) break;
      EXPECT_THAT(message_of(ErrorKind::kInvalidArgument, call), HasSubstr(expected));
    }
    EXPECT_EQ(count_ranks(group), 2);
  });
}

TEST(Sums, HaveTheSameBitsWhateverTheSizeOffsetOrAlgorithm) {
  constexpr int kSize = 5;
  constexpr std::size_t kCount = 100000;
  std::vector<Floats> inputs(kSize, Floats(kCount));
  Floats expected(kCount);
  std::mt19937 random(1);
  for (Floats& input : inputs) {
    for (std::size_t i = 0; i < kCount; ++i)
      expected[i] += input[i] = std::normal_distribution<float>()(random);
  }
  run_ranks({.size = kSize}, [&](Rank& rank) {
    const float* in = inputs[rank.rank].data();
    for (const std::size_t count : {kCount - 3, std::size_t{7}, std::size_t{500}}) {
      Floats out(count);
      rank.group.all_reduce({in + 3, count}, out);
      EXPECT_TRUE(std::equal(out.begin(), out.end(), expected.begin() + 3));
    }
    Floats part(kCount / kSize);
    rank.group.reduce_scatter({in, kCount}, part);
    EXPECT_TRUE(std::equal(part.begin(), part.end(), &expected[rank.rank * part.size()]));
  });
}

detail::WorkCounters counters_of(const Group& group) { return channel_of(group).counters; }

TEST(SharedMemory, IsNotStaged) {
  run_ranks({}, [](Rank& rank) {
    constexpr std::size_t kBytes = 1 << 23;
    const auto memory = rank.shared_memory(kBytes + 1);
    std::vector<std::byte> out(2 * kBytes);
    const ConstBuffer view(static_cast<std::byte*>(memory.get()) + 1, kBytes);
    std::vector<std::byte> plain(kBytes);
    rank.group.all_gather(rank.rank == 0 ? view : ConstBuffer(plain), out);
    EXPECT_EQ(counters_of(rank.group).bytes_read, (rank.rank == 0 ? 2 : 3) * kBytes);
  });
}

TEST(LargeSums, CostEachRankAboutTheSameAtAnySize) {
  for (const int size : {3, 16}) {
    run_ranks({.size = size}, [](Rank& rank) {
      Floats data(1 << 18);
      rank.group.all_reduce(data, data);
      EXPECT_LE(counters_of(rank.group).bytes_read, 3 * data.size() * sizeof(float));
    });
  }
}

}  // namespace
}  // namespace stretto::test
