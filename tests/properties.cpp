#include <gtest/gtest.h>

#include <thread>
#include <tuple>
#include <utility>

#include "support/random_program.h"
#include "support/setting.h"

namespace stretto::test {
namespace {

class RandomPrograms : public testing::TestWithParam<std::tuple<int, bool>> {};

TEST_P(RandomPrograms, MatchTheSequentialModel) {
  const auto [size, tiny] = GetParam();
  for (const std::uint64_t seed : {1, 2}) {
    const RandomProgram program = {.seed = seed * 100 + size, .calls = size < 8 ? 800U : 150U};
    SCOPED_TRACE(testing::Message() << "seed " << program.seed);
    EXPECT_NO_THROW(run_ranks({.size = size, .tiny = tiny},
                              [&](Rank& rank) { run_random_program(rank, program); }));
  }
}

INSTANTIATE_TEST_SUITE_P(Sizes, RandomPrograms,
                         testing::Combine(testing::Values(1, 2, 3, 5, 11), testing::Bool()));

class RandomProgramsAcrossHosts : public testing::TestWithParam<const char*> {};

TEST_P(RandomProgramsAcrossHosts, MatchTheSequentialModel) {
  const int size = static_cast<int>(std::string_view(GetParam()).size() + 1) / 2;
  for (const bool tiny : {true, false}) {
    const RandomProgram program = {.seed = std::hash<std::string_view>()(GetParam()),
                                   .calls = size < 5 ? 400U : 120U};
    EXPECT_NO_THROW(run_ranks({.size = size, .tiny = tiny, .hosts = GetParam()},
                              [&](Rank& rank) { run_random_program(rank, program); }));
  }
}

INSTANTIATE_TEST_SUITE_P(Layouts, RandomProgramsAcrossHosts,
                         testing::Values("a,b", "a,a,b,b", "a,b,a,a", "a,b,c",
                                         "c,a,b,a,d,e,f,b,a"));

// The sanitizers cannot see inside UCX, and there is none for the cross build.
#ifdef STRETTO_TESTS_UCX
// UCX chooses the rendezvous only over RDMA, unless it is told to.
TEST_P(RandomProgramsAcrossHosts, MatchTheSequentialModelOnUcx) {
  const int size = static_cast<int>(std::string_view(GetParam()).size() + 1) / 2;
  for (const auto& [tiny, rendezvous] : {std::pair(true, "100"), {true, "inf"}, {false, "256k"}}) {
    const Setting threshold("UCX_RNDV_THRESH", rendezvous);
    const RandomProgram program = {.seed = std::hash<std::string_view>()(GetParam()) + 1,
                                   .calls = size < 5 ? 300U : 60U};
    EXPECT_NO_THROW(run_ranks({.size = size, .tiny = tiny, .hosts = GetParam(), .on_ucx = true},
                              [&](Rank& rank) { run_random_program(rank, program); }));
  }
}
#endif

TEST(RandomProgram, MatchesTheModelOnSixtyFourRanks) {
  EXPECT_NO_THROW(run_ranks({.size = 64, .tiny = true}, [](Rank& rank) {
    run_random_program(rank, {.seed = 7, .calls = 30});
  }));
}

TEST(RandomProgram, MatchesTheModelWithBorrowedThreads) {
  std::atomic<int> loans = 0;
  const Parallel two_threads = {.threads = [] { return 2; },
                                .run =
                                    [&](int count, const std::function<void(int)>& body) {
                                      ++loans;
                                      const std::jthread second(body, count - 1);
                                      for (int i = 0; i < count - 1; ++i) body(i);
                                    }};
  run_ranks({.size = 2, .tiny = true, .parallel = two_threads},
            [](Rank& rank) { run_random_program(rank, {.seed = 8, .calls = 200}); });
  EXPECT_GT(loans, 0);
}

}  // namespace
}  // namespace stretto::test
