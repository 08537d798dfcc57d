#include "transport/tuning.h"

#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::Oversubscription;
using detail::Tuning;

Tuning tuning_for(int size, int cpus, double quota = 0, int threads = 1) {
  detail::RankResources resources = {
      .machine = {.cpus = {}, .quota_cpus = quota, .l2_bytes = 2 * detail::kMiB},
      .threads = threads};
  std::vector<detail::RankResources> ranks(size, resources);
  for (int cpu = 0; cpu < cpus; ++cpu) ranks[cpu % size].machine.cpus.set(cpu);
  return Tuning::derive(ranks);
}

TEST(Tuning, CountsTheCpusOfAllRanksAndTheQuota) {
  EXPECT_EQ(tuning_for(4, 4).oversubscription, Oversubscription::kNone);
  EXPECT_EQ(tuning_for(4, 2).oversubscription, Oversubscription::kCpus);
  EXPECT_EQ(tuning_for(4, 64, 2.5).oversubscription, Oversubscription::kQuota);
  EXPECT_EQ(tuning_for(4, 64, 4).oversubscription, Oversubscription::kNone);
}

TEST(Tuning, ContainersOfOnePodEachHaveTheirOwnQuota) {
  std::vector<detail::RankResources> ranks(4);
  for (std::uint64_t container = 0; detail::RankResources& rank : ranks) {
    rank.machine = {
        .cpus = 0xffff, .quota_cpus = 2, .quota_cgroup = ++container, .l2_bytes = detail::kMiB};
  }
  EXPECT_EQ(Tuning::derive(ranks).oversubscription, Oversubscription::kNone);
  EXPECT_EQ(Tuning::derive(ranks).cores, 2);
  ranks[1].machine.quota_cgroup = ranks[2].machine.quota_cgroup = ranks[0].machine.quota_cgroup;
  EXPECT_EQ(Tuning::derive(ranks).oversubscription, Oversubscription::kQuota);
}

TEST(Tuning, LendsARankNoMoreThreadsThanItsShareOfTheCores) {
  EXPECT_EQ(tuning_for(2, 64, 0, 64).cores, 32);
  EXPECT_EQ(tuning_for(2, 64, 9, 64).cores, 4);
  EXPECT_EQ(tuning_for(2, 2, 0, 64).chunk, tuning_for(2, 2).chunk);
}

TEST(Tuning, KeepsAChannelAndAllRingsUnderEightMebibytesAtAnySize) {
  for (const int size : {1, 2, 3, 64, 127, 256, 1024}) {
    for (const int threads : {1, 128}) {
      const Tuning tuning = tuning_for(size, 1024, 0, threads);
      EXPECT_LT(2 * tuning.buffer + 64 * detail::kKiB, 8 * detail::kMiB);
      EXPECT_LE(tuning.ring * size, 4 * detail::kMiB);
      EXPECT_LE(tuning.cell(size) * size, tuning.buffer);
      EXPECT_GE(tuning.cell(size), detail::kCacheLineBytes);
    }
  }
}

}  // namespace
}  // namespace stretto::test
