// A failure as data: every rank gets the same kind, ranks at fault, call and text.

#include <latch>
#include <tuple>

#include "base/stopwatch.h"
#include "comm/group_access.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::Failure;

class OnEachLayout : public testing::TestWithParam<const char*> {
 protected:
  // Every rank but `silent` must end up with this failure of the world.
  static void expect_failure(const Failure& expected, int silent,
                             const std::function<void(Rank&)>& body) {
    std::latch over(4);
    run_ranks({.size = 4, .timeout = 2s, .hosts = GetParam()}, [&](Rank& rank) {
      body(rank);
      if (rank.rank != silent) {
        EXPECT_EQ(error_of([&] { rank.group.barrier(); }).kind(), expected.kind);
        const Failure failure =
            detail::GroupAccess::communicator(rank.group).failure().value_or(Failure());
        EXPECT_EQ(failure.ranks, expected.ranks);
        EXPECT_EQ(failure.call, expected.call);
        EXPECT_THAT(failure.text, HasSubstr(expected.text));
      }
      over.arrive_and_wait();
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Layouts, OnEachLayout,
                         testing::Values("", "a,a,b,b", "a,a,a,b", "a,b,c,d"));

TEST_P(OnEachLayout, AMismatchIsTheFaultOfTheSmallestSetOfRanks) {
  const Failure expected = {ErrorKind::kMismatch, {2}, "group \"world\", call 1", "rank 2 called"};
  expect_failure(expected, -1, [](Rank& rank) {
    Floats data(rank.rank == 2 ? 3 : 4);
    EXPECT_THROW(rank.group.all_reduce(data, data), Error);
  });
}

TEST_P(OnEachLayout, ATimeoutIsTheFaultOfTheAbsentRank) {
  const Failure expected = {ErrorKind::kTimeout, {3}, "group \"world\", call 1", "for rank 3."};
  expect_failure(expected, 3, [](Rank& /*rank*/) {});
}

TEST_P(OnEachLayout, ALossIsTheFaultOfTheRankThatLeft) {
  const Failure expected = {ErrorKind::kRankLost, {1}, "group \"world\", call 1", "rank 1 left"};
  std::latch all_set_up(4);
  expect_failure(expected, 1, [&](Rank& rank) {
    all_set_up.arrive_and_wait();
    if (rank.rank == 1) detail::GroupAccess::communicator(rank.group).close({});
  });
}

TEST_P(OnEachLayout, AnAbortIsTheFaultOfItsCaller) {
  std::latch all_set_up(4);
  expect_failure({ErrorKind::kAborted, {3}, "", "aborted by rank 3"}, -1, [&](Rank& rank) {
    all_set_up.arrive_and_wait();
    if (rank.rank == 3) rank.group.abort();
  });
}

TEST(Failure, SurvivesItsEncodingWithAnyTextAndAnyRanks) {
  const Failure sent = {ErrorKind::kSystem, {0, 4095}, "group \"a \\\" b\"", " two\nlines \"x\" "};
  const Failure received = Failure::decode(sent.encode());
  EXPECT_EQ(std::tie(received.kind, received.ranks, received.call, received.text),
            std::tie(sent.kind, sent.ranks, sent.call, sent.text));
  EXPECT_THAT(Failure::decode(Failure().encode()).ranks, ElementsAre());
}

TEST(Stopwatch, CountsShortGapsWholeAndASuspensionHardlyAtAll) {
  const auto start = detail::Clock::now();
  detail::Stopwatch stopwatch(start);
  EXPECT_EQ(stopwatch.elapsed(start + 100ms), 100ms);
  EXPECT_EQ(stopwatch.elapsed(start + 100ms + 1h), 100ms + detail::Stopwatch::kMaxGap);
}

}  // namespace

}  // namespace stretto::test
