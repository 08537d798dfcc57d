#include "trace/live_doctor.h"

#include "support/testing.h"

namespace stretto::test {
namespace {

// The ranks that the doctor calls absent when rank 1 waits for rank 0, which waits for rank 2.
std::vector<int> absent_in_chain(int rank_1_waited_ms, int rank_0_waited_ms) {
  const auto waiting = [](int rank, int awaited, int ms) {
    const detail::ProcessReport::Wait wait = {.call = {.rank = rank, .awaited_ranks = {awaited}},
                                              .duration = std::chrono::milliseconds(ms)};
    return detail::RankReport{.report = detail::ProcessReport{.waits = {wait}}};
  };
  const detail::JobReport job = {{0, waiting(0, 2, rank_0_waited_ms)},
                                 {1, waiting(1, 0, rank_1_waited_ms)},
                                 {2, {.report = detail::ProcessReport()}}};
  for (const auto& finding : detail::trace::diagnose_report(job).findings) {
    if (finding.kind == "absence") return finding.ranks;
  }
  return {};
}

TEST(LiveDoctor, BlamesTheEndOfAChainOfLongWaits) {
  EXPECT_EQ(absent_in_chain(1100, 1000), std::vector{2});
  EXPECT_EQ(absent_in_chain(40000, 1000), std::vector{2});
  EXPECT_EQ(absent_in_chain(900, 1100), std::vector{2});
}

TEST(LiveDoctor, DoesNotBlameARankThatHasWaitedAlmostAsLong) {
  EXPECT_EQ(absent_in_chain(1100, 900), std::vector<int>());
  EXPECT_EQ(absent_in_chain(1100, 200), std::vector<int>());
}

TEST(LiveDoctor, BlamesARankThatIsBusyWithOtherCalls) {
  EXPECT_EQ(absent_in_chain(40000, 200), std::vector{0});
}

}  // namespace
}  // namespace stretto::test
