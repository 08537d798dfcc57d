// Group::shrink, with ranks that are threads, and with processes that are killed.
#include <csignal>
#include <latch>
#include <random>
#include <set>

#include "comm/group_access.h"
#include "comm/process.h"
#include "shm/liveness.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

// The first ranks of the group's members, in the group's order, such as "0 1 3".
std::string members_of(Group& group, int first_rank) {
  const std::vector<int> own = {first_rank};
  std::vector<int> all(group.size());
  group.all_gather(own, all);
  std::string text;
  for (const int rank : all) text += cat(text.empty() ? "" : " ", rank);
  return text;
}

void leave(Group& group) { const Group destroyed = std::move(group); }

class Shrink : public testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Layouts, Shrink, testing::Values("", "a,a,b,b", "a,b,c,d"));

TEST_P(Shrink, GoesOnAgainAndAgainWithoutRanksThatHaveLeft) {
  run_ranks({.size = 4, .hosts = GetParam()}, [](Rank& self) {
    Group group = self.group.subgroup({3, 2, 1, 0}, "dp");
    bool has_left = false;
    for (const auto& [leaver, rest] : {std::pair{3, "2 1 0"}, {1, "2 0"}, {0, "2"}}) {
      self.group.barrier();
      if (self.rank == leaver) leave(group);
      has_left |= self.rank == leaver;
      if (has_left) continue;
      const Error error = error_of([&] { count_ranks(group); });
      EXPECT_EQ(error.kind(), ErrorKind::kRankLost);
      EXPECT_THAT(error.ranks(), ElementsAre(leaver));
      EXPECT_THAT(error.what(), StartsWith(leaver == 3 ? "group \"dp\"" : "group \"dp:shrunk\""));
      group = group.shrink();
      EXPECT_EQ(members_of(group, self.rank), rest);
    }
  });
}

TEST_P(Shrink, ThrowsTheFirstCauseIfNoRankWasLost) {
  run_ranks({.size = 4, .hosts = GetParam()}, [](Rank& self) {
    Floats data(self.rank == 2 ? 2 : 1);
    const Error first = error_of([&] { self.group.all_reduce(data, data); });
    EXPECT_THAT(first.ranks(), ElementsAre(2));
    EXPECT_EQ(message_of(ErrorKind::kMismatch, [&] { self.group.shrink(); }), first.what());
  });
}

TEST_P(Shrink, LeavesAHealthyGroupAsItIs) {
  run_ranks({.size = 4, .hosts = GetParam()}, [](Rank& self) {
    Group group = self.group.subgroup({0, 1, 2, 3}, "dp");
    EXPECT_EQ(message_of(ErrorKind::kInvalidArgument, [&] { group.shrink(); }),
              "shrink: group \"dp\" has not failed, and none of its ranks has been lost");
    EXPECT_EQ(count_ranks(group), 4);
    self.group.barrier();
    if (self.rank > 0) {
      Group rest = group.shrink();
      EXPECT_EQ(members_of(rest, self.rank), "1 2 3");
    }
    leave(group);
    self.group.barrier();
  });
}

TEST_P(Shrink, EndsASurvivorsCallThatDoesNotNeedTheLostRank) {
  run_ranks({.size = 4, .hosts = GetParam()}, [](Rank& self) {
    Group group = self.group.subgroup({0, 1, 2, 3}, "dp");
    self.group.barrier();
    Floats data(1);
    if (self.rank == 1) {
      EXPECT_THAT(error_of([&] { group.recv(data, 2); }).ranks(), ElementsAre(3));
    }
    if (self.rank != 3) {
      Group rest = group.shrink();
      EXPECT_EQ(members_of(rest, self.rank), "0 1 2");
    }
    leave(group);
    self.group.barrier();
  });
}

TEST(ShrinkAcrossACut, OnlyTheMajorityGoesOn) {
  std::latch is_cut(5);
  std::latch has_ended(5);
  run_ranks({.size = 5, .hosts = "a,b,a,b,c"}, [&](Rank& self) {
    self.group.barrier();
    is_cut.arrive_and_wait();
    for (const int minority : {0, 2}) {
      for (const int majority : {1, 3, 4}) self.wires->cut(minority, majority);
    }
    if (self.rank == 0 || self.rank == 2) {
      const Error error = error_of([&] { self.group.shrink(); });
      EXPECT_THAT(error.what(),
                  StartsWith("group \"world\", shrink: ranks 0, 2 cannot go on without a majority. "
                             "There is no proof that ranks 1, 3-4 died"));
      EXPECT_THAT(error.ranks(), ElementsAre(1, 3, 4));
    } else {
      Group rest = self.group.shrink();
      EXPECT_EQ(members_of(rest, self.rank), "1 3 4");
    }
    has_ended.arrive_and_wait();
  });
}

TEST(ShrinkWithoutARank, NamesOneThatRunsButNeverCallsItAndTellsThatRankLater) {
  std::latch has_timed_out(2);
  run_ranks({.size = 4, .hosts = "a,a,b,b"}, [&](Rank& self) {
    Group group = self.group.subgroup({0, 1, 2, 3}, "dp");
    self.group.barrier();
    detail::GroupAccess::communicator(group).set_timeout(100ms);
    if (self.rank == 2) has_timed_out.wait();
    if (self.rank != 3) {
      const Error error = error_of([&] { group.shrink(); });
      if (self.rank != 2) has_timed_out.count_down();
      EXPECT_THAT(
          error.what(),
          StartsWith(
              "group \"dp\", shrink: timed out after 0.1 s waiting for rank 2 to call shrink."));
      EXPECT_THAT(error.ranks(), ElementsAre(2));
    }
    leave(group);
    self.group.barrier();
  });
}

// The consensus looks for interrupts after each vote that it publishes.
class KillAfterVotes final : public detail::LanguageHooks {
 public:
  void arm(int votes) { left_ = votes; }
  void check_interrupt() override {
    if (--left_ == 0) raise(SIGKILL);
  }

 private:
  int left_ = 0;
};

class ShrinkAfterKills : public testing::TestWithParam<const char*> {
 protected:
  static constexpr int kSize = 5;

  void SetUp() override {
    if (!detail::Liveness::detects_death()) GTEST_SKIP() << "this system has no robust mutexes";
#ifndef STRETTO_TESTS_UCX
    if (*GetParam() != 0) GTEST_SKIP() << "UCX is not used in this build";
#endif
  }

  // Rank 0 dies, and `doom` prepares the victim's death. Every rank stores what it knows of each
  // group that shrink returns, without using it, since the victim may be a member.
  static void run_with_second_death(int victim, const std::function<void()>& doom) {
    const Setting hosts("STRETTO_PRETEND_HOSTS", GetParam());
    Processes ranks(kSize, [&](Store& store, int rank) {
      Group group(store, rank, kSize);
      store.set(cat("joined ", rank), "");
      if (rank == 0) sleep_for_ever();
      error_of([&] { group.barrier(); });
      if (rank == victim) doom();
      group = group.shrink();
      store.set(cat("first ", rank), cat(detail::GroupAccess::communicator(group).id()));
      if (rank == victim) raise(SIGKILL);
      if (group.size() == kSize - 1) group = group.shrink();
      return members_of(group, rank);
    });
    for (int rank = 0; rank < kSize; ++rank) ranks.await(cat("joined ", rank));
    ranks.signal(0, SIGKILL);
    std::string survivors;
    for (int rank = 1; rank < kSize; ++rank) {
      if (rank != victim) survivors += cat(survivors.empty() ? "" : " ", rank);
    }
    std::set<std::string> first_groups;
    for (int rank = 1; rank < kSize; ++rank) {
      EXPECT_EQ(ranks.report(rank), rank == victim ? "signal 9" : survivors);
      if (const auto id = ranks.store().get(cat("first ", rank))) first_groups.insert(*id);
    }
    EXPECT_EQ(first_groups.size(), 1U);
  }
};
INSTANTIATE_TEST_SUITE_P(Layouts, ShrinkAfterKills, testing::Values("", "a,a,b,b,b", "a,b,c,d,e"));

// Rank 1 coordinates, and rank 3 does not. Neither publishes more than 7 votes.
TEST_P(ShrinkAfterKills, AgreesWhenAnotherRankDiesAfterAnyOfItsVotes) {
  for (const int victim : {1, 3}) {
    for (int votes = 1; votes <= 8; ++votes) {
      SCOPED_TRACE(cat("rank ", victim, " dies after ", votes, " votes"));
      run_with_second_death(victim, [&] {
        static KillAfterVotes hooks;
        hooks.arm(votes);
        detail::set_hooks(hooks);
      });
    }
  }
}

// These also hit the set-up of the new group.
TEST_P(ShrinkAfterKills, AgreesWhenAnotherRankDiesAtARandomMoment) {
  std::mt19937 random(21);
  for (int run = 0; run < 12; ++run) {
    const int victim = 1 + static_cast<int>(random() % (kSize - 1));
    const auto delay = std::chrono::microseconds(random() % (*GetParam() != 0 ? 20000 : 6000));
    SCOPED_TRACE(cat("rank ", victim, " dies after ", delay.count(), " us"));
    run_with_second_death(victim, [&] {
      std::thread([delay] {
        std::this_thread::sleep_for(delay);
        raise(SIGKILL);
      }).detach();
    });
  }
}

}  // namespace
}  // namespace stretto::test
