#include "sched/wait_predictor.h"

#include <latch>

#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::Site;
using detail::WaitPredictor;

TEST(WaitPredictor, LearnsEachSiteByItselfAndForgetsAtTheFirstOverlap) {
  detail::Runtime runtime;
  const detail::Task task(runtime, {});
  const detail::Task other(runtime, {});
  const Site site(1 << Site::kLineBits);
  WaitPredictor predictor;
  // The thread may be preempted between two lines, which counts as overlap.
  const auto learn = [&] {
    for (int call = 0; call < 1000 && !predictor.expects_wait(site); ++call) {
      predictor.note_return(task, site);
      predictor.note_wait(task);
    }
    return predictor.expects_wait(site);
  };
  const std::vector<std::function<void()>> overlaps = {
      [&] { std::this_thread::sleep_for(2 * WaitPredictor::kHandOver); },
      [&] { predictor.note_next_call(); }, [&] { predictor.note_wait(other); }};
  for (const auto& overlap : overlaps) {
    EXPECT_FALSE(predictor.expects_wait(site));
    ASSERT_TRUE(learn());
    EXPECT_FALSE(predictor.expects_wait(Site(2 << Site::kLineBits)));
    predictor.note_return(task, site);
    overlap();
    predictor.note_wait(task);
  }
  EXPECT_FALSE(predictor.expects_wait(site));
}

TEST(WaitPredictor, AWrongPredictionNeitherBlocksTheCallerNorStrandsTheCall) {
  std::latch issued(1);
  std::latch peer_has_finished(1);
  run_ranks({}, [&](Rank& rank) {
    Floats data(200000);
    const auto start = [&] {
      std::ranges::fill(data, 1);
      return rank.group.all_reduce(data, data, {}, async());
    };
    for (int call = 0; call < 20; ++call) start().wait();
    if (rank.rank == 1) {
      issued.wait();
      start().wait();
      peer_has_finished.count_down();
    } else {
      const Work work = start();
      issued.count_down();
      peer_has_finished.wait();
      work.wait();
    }
    EXPECT_EQ(std::ranges::count(data, 2), data.size());
  });
}

}  // namespace
}  // namespace stretto::test
