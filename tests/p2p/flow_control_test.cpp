// Credits and parked receives, over shared memory and over the network.

#include <latch>

#include "support/testing.h"

namespace stretto::test {
namespace {

class OnEachTransport : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Layouts, OnEachTransport, testing::Values("", "a,b"));

std::size_t running_tasks(detail::Runtime& runtime) {
  detail::Scheduler::View view;
  runtime.scheduler().begin_driving();
  runtime.scheduler().pass(view, detail::kNobody);
  runtime.scheduler().end_driving(view);
  return view.tasks.size();
}

TEST_P(OnEachTransport, EagerSendsStopAtTheCreditsAndALaterTagOvertakesThem) {
  constexpr int kMessages = 500;
  std::latch counted(1);
  run_ranks({.tiny = true, .hosts = GetParam()}, [&](Rank& rank) {
    std::vector<int> values = detail::iota(kMessages);
    int marker = 7;
    if (rank.rank == 0) {
      std::vector<Work> sends;
      sends.reserve(kMessages);
      for (int& value : values) sends.push_back(rank.group.send({&value, 1}, 1, 0, async()));
      rank.group.send({&marker, 1}, 1, 1);
      // The receiver has read every packet by now, but has matched none of these.
      const auto finished = std::ranges::count_if(sends, &Work::done);
      EXPECT_GT(finished, 0);
      EXPECT_LT(finished, 50);
      counted.count_down();
      for (const Work& send : sends) send.wait();
      return;
    }
    rank.group.recv({&marker, 1}, 0, 1);
    counted.wait();
    std::vector<int> received(kMessages, -1);
    for (int& value : received) rank.group.recv({&value, 1}, 0);
    EXPECT_EQ(received, values);
  });
}

TEST_P(OnEachTransport, CreditsComeBackSoThatSendsStayEager) {
  std::latch sent_last(1);
  run_ranks({.tiny = true, .hosts = GetParam()}, [&](Rank& rank) {
    for (int i = 0; i < 1000; ++i) {
      int value = rank.rank == 0 ? i : -1;
      if (rank.rank == 0) rank.group.send({&value, 1}, 1);
      if (rank.rank == 1) rank.group.recv({&value, 1}, 0);
      ASSERT_EQ(value, i);
    }
    int value = 0;
    if (rank.rank == 1) {
      rank.group.send({&value, 1}, 0);
      sent_last.wait();
      rank.group.recv({&value, 1}, 0);
    } else {
      rank.group.recv({&value, 1}, 1);
      rank.group.send({&value, 1}, 1);  // Its receive is posted only after it has returned.
      sent_last.count_down();
    }
  });
}

TEST_P(OnEachTransport, IdleReceivesAreNotSteppedAndFinishWithNobodyWaiting) {
  constexpr int kReceives = 2000;
  run_ranks({.hosts = GetParam()}, [&](Rank& rank) {
    std::vector<int> values(kReceives, -1);
    std::vector<Work> receives;
    for (int tag = 0; tag < kReceives && rank.rank == 1; ++tag) {
      receives.push_back(
          rank.group.recv({&values[tag], 1}, tag % 2 == 0 ? 0 : kAnySource, tag, async()));
    }
    if (rank.rank == 1) {
      EXPECT_EQ(running_tasks(rank.runtime), 1U);
    }
    rank.group.barrier();
    // The oldest receive, which polls for the others, finishes first, and then every third one.
    for (int i = 0; i < kReceives && rank.rank == 0; ++i) {
      const int tag = i * 3 % kReceives;
      rank.group.send({&tag, 1}, 1, tag);
    }
    if (rank.rank == 1) {
      while (!rank.runtime.scheduler().unfinished(nullptr).empty())
        std::this_thread::sleep_for(1ms);
      EXPECT_EQ(values, detail::iota(kReceives));
    }
    rank.group.barrier();
  });
}

TEST_P(OnEachTransport, AParkedReceiveThatIsOnlyPolledFailsWhenItsPeerLeaves) {
  std::latch posted(1);
  run_ranks({.hosts = GetParam()}, [&](Rank& rank) {
    if (rank.rank == 0) {
      posted.wait();
      const Group leaving = std::move(rank.group);
      return;
    }
    Floats data(2);
    const Work poller = rank.group.recv({data.data(), 1}, 0, 0, async());
    const Work parked = rank.group.recv({&data[1], 1}, 0, 1, async());
    posted.count_down();
    while (!parked.done()) std::this_thread::sleep_for(1ms);
    EXPECT_THAT(message_of(ErrorKind::kRankLost, [&] { parked.wait(); }),
                HasSubstr("point-to-point call 2: rank 0 left the group"));
    EXPECT_THROW(poller.wait(), Error);
  });
}

}  // namespace

}  // namespace stretto::test
