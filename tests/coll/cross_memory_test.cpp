// Large all-to-alls and all-gathers that read from the peers' own memory, through the kernel.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <numeric>

#include "comm/group_access.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

constexpr std::size_t kSegment = 300000;

// As a container's profile does. It holds for all threads of this process.
bool forbid_cross_memory(std::uint32_t action = SECCOMP_RET_ERRNO | EPERM) {
  std::array<sock_filter, 4> rules = {{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, action),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter = {rules.size(), rules.data()};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) == 0;
}

Group join_with_cross_memory(Store& store, int rank, int size,
                             std::chrono::milliseconds timeout = 60s) {
  const auto always = [](detail::Tuning& tuning, int /*size*/) { tuning.cross_memory = 0; };
  return detail::GroupAccess::wrap(detail::Communicator::join(
      {.rank = rank, .size = size, .options = {.timeout = timeout}, .adjust_tuning = always},
      store));
}

// Each rank's input counts up from a number of its own.
bool all_to_all_is_right(Group& group) {
  const auto first_of = [](int rank) { return rank * 10000000; };
  std::vector<int> in(kSegment * group.size());
  std::vector<int> out(in.size());
  std::vector<int> expected(in.size());
  std::iota(in.begin(), in.end(), first_of(group.rank()));
  for (int peer = 0; peer < group.size(); ++peer) {
    const std::span part = std::span(expected).subspan(peer * kSegment, kSegment);
    std::iota(part.begin(), part.end(), first_of(peer) + group.rank() * kSegment);
  }
  group.all_to_all(in, out);
  return out == expected;
}

class CrossMemory : public testing::Test {
 protected:
  void SetUp() override {
    Processes ranks(2, [](Store& store, int rank) {
      Group group = join_with_cross_memory(store, rank, 2);
      all_to_all_is_right(group);
      return cat(!channel_of(group).cross_memory_has_failed && forbid_cross_memory());
    });
    if (ranks.report(0) == "0") GTEST_SKIP() << "this system forbids it, or has no seccomp";
  }
};

TEST_F(CrossMemory, MovesLargeSegmentsWithoutARoundForEachCell) {
  Processes ranks(3, [](Store& store, int rank) {
    Group group = join_with_cross_memory(store, rank, 3);
    const bool is_right = all_to_all_is_right(group);
    return cat(is_right, " in ", channel_of(group).rounds());
  });
  for (const int rank : {0, 1, 2}) EXPECT_EQ(ranks.report(rank), "1 in 3");
}

TEST_F(CrossMemory, GivesWayToStagingWhenOneRankLosesThePermission) {
  Processes ranks(3, [](Store& store, int rank) {
    Group group = join_with_cross_memory(store, rank, 3);
    std::string report = cat(all_to_all_is_right(group));
    if (rank == 1) forbid_cross_memory();
    for (int call = 0; call < 2; ++call) report += cat(all_to_all_is_right(group));
    return cat(report, " ", channel_of(group).cross_memory_has_failed);
  });
  for (const int rank : {0, 1, 2}) EXPECT_EQ(ranks.report(rank), "111 1");
}

TEST_F(CrossMemory, IsNeverChosenByASetUpInWhichOneRankMayNotUseIt) {
  Processes ranks(2, [](Store& store, int rank) {
    if (rank == 1) forbid_cross_memory();
    Group group(store, rank, 2);
    const bool is_never = channel_of(group).tuning().cross_memory == detail::Crossovers::kNever;
    return cat(is_never, all_to_all_is_right(group));
  });
  for (const int rank : {0, 1}) EXPECT_EQ(ranks.report(rank), "11");
}

TEST_F(CrossMemory, IsNotEvenTriedIfOneRankTurnsItOff) {
  Processes ranks(2, [](Store& store, int rank) {
    const Setting cma("STRETTO_CMA", rank == 0 ? "" : "0");
    forbid_cross_memory(SECCOMP_RET_KILL_PROCESS);
    Group group(store, rank, 2);
    return cat(all_to_all_is_right(group));
  });
  for (const int rank : {0, 1}) EXPECT_EQ(ranks.report(rank), "1");
}

TEST_F(CrossMemory, LeavesACallThatFitsOneRoundToStagingWhateverItsThreshold) {
  Processes ranks(2, [](Store& store, int rank) {
    Group group = join_with_cross_memory(store, rank, 2);
    int wrong = 0;
    for (int call = 0; call < 6; ++call) {
      const std::vector<int> in(1000, 10 * call + rank);
      std::vector<int> out(2000);
      if (call % 2 == rank) usleep(5000);
      group.all_gather(in, out);
      wrong += out.front() != 10 * call || out.back() != 10 * call + 1 ? 1 : 0;
    }
    return cat(wrong, " wrong in ", channel_of(group).rounds());
  });
  for (const int rank : {0, 1}) EXPECT_EQ(ranks.report(rank), "0 wrong in 6");
}

TEST_F(CrossMemory, ALateReaderTakesNothingFromAnInputThatItsOwnerHasGotBack) {
  Processes ranks(2, [](Store& store, int rank) {
    Group group = join_with_cross_memory(store, rank, 2, rank == 0 ? 1s : 60s);
    Floats in(kSegment, 1);
    Floats out(2 * kSegment, 0);
    if (rank == 1) {
      const Work work = group.all_gather(in, out, async());
      store.set("posted", "");
      raise(SIGSTOP);
      error_of([&] { work.wait(); });
      store.set("done", "");
      return cat(std::ranges::count(out, 666), " poisoned");
    }
    while (!store.get("posted")) usleep(1000);
    usleep(200000);
    const Error error = error_of([&] { group.all_gather(in, out); });
    std::ranges::fill(in, 666);
    store.set("reused", "");
    while (!store.get("done")) usleep(1000);
    return cat(error.kind() == ErrorKind::kTimeout);
  });
  ranks.await("reused");
  ranks.signal(1, SIGCONT);
  EXPECT_EQ(ranks.report(1), "0 poisoned");
  EXPECT_EQ(ranks.report(0), "1");
}

TEST(Crossovers, AreMeasuredOnceInAProcessAndAreTheSameOnAllRanks) {
  run_ranks({.size = 3, .measures = true}, [](Rank& rank) {
    EXPECT_GT(channel_of(rank.group).rounds(), 0);
    EXPECT_EQ(channel_of(rank.group).calls, 0);
    // Each rank is in two pairs. The second pair has a rank that knows the thresholds already.
    for (const std::vector<int>& pair : {std::vector{0, 1}, {2, 1}, {0, 2}}) {
      if (std::ranges::count(pair, rank.rank) == 0) continue;
      Group group = rank.group.subgroup(pair, cat("pair ", pair[0], pair[1]));
      const detail::Channel& channel = channel_of(group);
      EXPECT_EQ(channel.rounds() > 0, pair == std::vector({0, 1}));
      const std::vector own = {channel.tuning().zero_copy, channel.tuning().cross_memory};
      std::vector<std::size_t> both(4);
      group.all_gather(own, both);
      EXPECT_THAT(both, ElementsAre(own[0], own[1], own[0], own[1]));
      EXPECT_TRUE(all_to_all_is_right(group));
    }
  });
}

}  // namespace
}  // namespace stretto::test
