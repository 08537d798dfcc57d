// Ranks that are alive, but late, absent, or giving up.
#include <latch>

#include "support/testing.h"

namespace stretto::test {
namespace {

TEST(Absence, TheTimeoutNamesWhoIsMissingAndItsLastCallsAfterOneWarning) {
  std::latch timed_out(2);
  testing::internal::CaptureStderr();
  run_ranks({.size = 3, .timeout = 1500ms}, [&](Rank& rank) {
    count_ranks(rank.group);
    if (rank.rank == 1) timed_out.wait();
    EXPECT_THAT(
        message_of(ErrorKind::kTimeout, [&] { rank.group.barrier(); }),
        AllOf(StartsWith("group \"world\", call 2: "),
              HasSubstr("timed out after 1.5 s in barrier() waiting for rank 1. Rank 1 (pid"),
              HasSubstr("all_reduce(float32[1], sum) as call 1 of \"world\"")));
    if (rank.rank != 1) timed_out.count_down();
  });
  const std::string printed = testing::internal::GetCapturedStderr();
  const std::string warning = "rank 0 has spent 0.5 s in barrier() waiting for rank 1.";
  EXPECT_THAT(printed, HasSubstr(warning));
  EXPECT_EQ(printed.find(warning), printed.rfind(warning));
}

TEST(Absence, TheSettingLetsAnIdleRankWaitPastTheGroupsTimeout) {
  const Setting none("STRETTO_TIMEOUT", "none");
  run_ranks({.timeout = 1ms}, [](Rank& rank) {
    if (rank.rank == 1) std::this_thread::sleep_for(300ms);
    EXPECT_EQ(count_ranks(rank.group), 2);
  });
}

// An interpreter makes no more calls some time before its exit status is known.
void expect_after_exit_begins(const std::function<void(Rank&)>& finish_exit, const char* message) {
  std::latch exiting(1);
  run_ranks({}, [&](Rank& rank) {
    count_ranks(rank.group);
    if (rank.rank == 1) {
      rank.runtime.begin_exit(detail::ExitState::kExiting);
      exiting.count_down();
      return finish_exit(rank);
    }
    exiting.wait();
    EXPECT_THAT(message_of(ErrorKind::kRankLost, [&] { rank.group.barrier(); }),
                HasSubstr(message));
  });
}

TEST(Absence, ACallWaitsForTheStatusOfARankThatIsExiting) {
  const auto fail_soon = [](Rank& rank) {
    std::this_thread::sleep_for(200ms);
    rank.runtime.finish_exit(detail::ExitState::kError);
  };
  expect_after_exit_begins(fail_soon, "rank 1 exited with an error, so barrier() cannot finish");
}

TEST(Absence, AnExitStatusThatDoesNotComeIsSaidToBeUnknown) {
  expect_after_exit_begins([](Rank&) {}, "The exit status of rank 1 is not yet known.");
}

TEST(Absence, AStreamThatOneRankNeverUsesIsNamed) {
  std::latch timed_out(1);
  run_ranks({.timeout = 1s}, [&](Rank& rank) {
    if (rank.rank == 1) return timed_out.wait();
    const Stream::Scope scope(Stream("item tables"));
    EXPECT_THAT(message_of(ErrorKind::kTimeout, [&] { rank.group.barrier(); }),
                HasSubstr("The stream \"item tables\" has never been used by rank 1."));
    timed_out.count_down();
  });
}

TEST(Absence, ALimitedWaitExpiresAndLeavesTheCallRunning) {
  std::latch expired(1);
  run_ranks({}, [&](Rank& rank) {
    if (rank.rank == 1) expired.wait();
    Floats data = {1};
    const Work work = rank.group.all_reduce(data, data, {}, async());
    if (rank.rank == 0) {
      EXPECT_THAT(message_of(ErrorKind::kTimeout, [&] { work.wait_for(50ms); }),
                  HasSubstr("for rank 1"));
      expired.count_down();
    }
    work.wait();
    EXPECT_THAT(data, ElementsAre(2));
  });
}

TEST(Absence, AbortReleasesEveryWaiterAndSurvivorsFormANewGroup) {
  run_ranks({.size = 3}, [](Rank& rank) {
    Floats data(1);
    std::jthread aborter;
    if (rank.rank == 2) {
      aborter = std::jthread([&] {
        std::this_thread::sleep_for(50ms);
        rank.group.abort();
      });
    }
    const auto wait = [&] {
      if (rank.rank == 0) rank.group.barrier(async());
      rank.rank == 0 ? rank.group.barrier() : rank.group.recv(data, 0);
    };
    EXPECT_EQ(message_of(ErrorKind::kAborted, wait), "group \"world\" was aborted by rank 2");
    Group again = rank.group.subgroup({0, 1, 2}, "again");
    EXPECT_EQ(count_ranks(again), 3);
  });
}

TEST(Absence, AnInputThatItsOwnerGotBackIsNotTakenForTheResult) {
  std::latch reused(1);
  run_ranks({.tiny = true}, [&](Rank& rank) {
    constexpr std::size_t kCount = 50;
    const auto memory = rank.shared_memory(kCount * sizeof(float));
    const Buffer in(static_cast<float*>(memory.get()), kCount);
    Floats out(kCount);
    rank.group.barrier();
    if (rank.rank == 0) {
      rank.group.all_reduce(in, out, {}, async());
      {
        const Group leaving = std::move(rank.group);
      }
      return reused.count_down();
    }
    reused.wait();
    EXPECT_THAT(message_of(ErrorKind::kRankLost, [&] { rank.group.all_reduce(in, out); }),
                HasSubstr("rank 0 left"));
  });
}

TEST(SetUp, TheTimeoutNamesTheRanksThatNeverCame) {
  run_ranks({.size = 1, .timeout = 200ms}, [](Rank& rank) {
    EXPECT_EQ(message_of(ErrorKind::kTimeout, [&] { rank.join("big", 1, 4); }),
              "group \"big\", set-up: timed out after 0.2 s waiting for ranks 0, 2-3.");
  });
}

TEST(SetUp, TheSameKeysServeGroupAfterGroup) {
  run_ranks({.size = 3}, [](Rank& rank) {
    std::vector<Group> kept;
    for (int i = 0; i < 30; ++i) {
      Group group = rank.join("again", (rank.rank + i) % 3, 3);
      ASSERT_EQ(count_ranks(group), 3);
      if ((i + rank.rank) % 2 == 0) kept.push_back(std::move(group));
    }
  });
}

TEST(SetUp, RanksThatDisagreeOnTheSizeAreTold) {
  run_ranks({}, [](Rank& rank) {
    EXPECT_THAT(
        message_of(ErrorKind::kMismatch, [&] { rank.join("odd", rank.rank, 2 + rank.rank); }),
        AllOf(HasSubstr("rank 1 expects 3"), HasSubstr("rank 0 expects 2")));
  });
}

}  // namespace
}  // namespace stretto::test
