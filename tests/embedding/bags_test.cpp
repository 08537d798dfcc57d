#include "embedding/bags.h"

#include <numeric>
#include <random>
#include <thread>

#include "comm/group_access.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

namespace em = detail::embedding;

TEST(EmbeddingPlan, CutsOnlyTheTableThatNoRankCouldBalance) {
  std::vector<em::Table> tables = {{"tiny", 10, 8}, {"huge", 10'000'000, 64}};
  for (int i = 0; i < 8; ++i) tables.push_back({cat("t", i), 100'000, 64});
  for (em::Table& table : tables) table.features = {table.name};
  const em::ShardingPlan plan(tables, detail::Rule::kSgd, 4);
  EXPECT_EQ(plan.tables()[0].sharding, em::Sharding::kReplicated);
  EXPECT_EQ(plan.tables()[1].sharding, em::Sharding::kRow);
  std::vector<int> whole_tables(4);
  for (int t = 2; t < 10; ++t) {
    ASSERT_EQ(plan.shards_of(t).size(), 1);
    ++whole_tables[plan.shards_of(t)[0].rank];
  }
  EXPECT_THAT(whole_tables, Each(2));
}

std::shared_ptr<detail::Communicator> communicator_of(Rank& rank) {
  return {&detail::GroupAccess::communicator(rank.group), [](detail::Communicator*) {}};
}

// Tables start at zero and gradients are whole numbers, so every value is exact. Each lookup is
// queued `staleness` updates early, while ranks sleep at random and rank 1 skips some backwards.
void train_against_a_model(Rank& rank, em::Sharding sharding, int staleness) {
  constexpr int kRows = 7;
  constexpr int kDim = 5;
  constexpr int kSteps = 12;
  const int size = rank.world.size;
  const auto ids_of = [](int step, int requester) {
    std::mt19937 random(100 * step + requester);
    std::vector<std::int64_t> ids(random() % 9);
    for (std::int64_t& id : ids) id = static_cast<std::int64_t>(random() % kRows);
    return ids;
  };
  const auto skips = [](int step, int requester) { return requester == 1 && step % 3 == 1; };
  std::vector<Floats> after = {Floats(kRows)};
  for (int step = 0; step < kSteps; ++step) {
    after.push_back(after.back());
    for (int requester = 0; requester < size; ++requester) {
      for (const auto id : ids_of(step, requester))
        after.back()[id] -= skips(step, requester) ? 0 : 1;
    }
  }

  const em::Table table = {"t", kRows, kDim, {"t"}, sharding};
  em::Bags bags(communicator_of(rank), em::ShardingPlan({table}, detail::Rule::kSgd, size),
                "tables", em::UpdateTime::kBackward);
  const auto send = [&](int step) {
    const auto ids = ids_of(step, rank.rank);
    const std::vector<std::int64_t> lengths = {std::ssize(ids)};
    auto handle = bags.send({{{{.pooling = em::Pooling::kNone}, ids, lengths}}}, true);
    if (staleness == 1) bags.look_up(handle);
    return handle;
  };
  std::mt19937 delays(rank.rank);
  const Floats gradient(kDim, static_cast<float>(size));
  auto next = send(0);
  for (int step = 0; step < kSteps; ++step) {
    bags.send_empty_gradient();
    const auto handle = std::exchange(next, send(step + 1));
    bags.forward(handle);
    bags.expect_gradient();
    std::this_thread::sleep_for(std::chrono::microseconds(delays() % 500));
    const em::WordBuffer output = bags.outputs(*handle)[0];
    Floats expected;
    for (const auto id : ids_of(step, rank.rank)) {
      expected.insert(expected.end(), kDim, after[std::max(step - staleness, 0)][id]);
    }
    EXPECT_EQ(Floats(output.floats(), output.floats() + output.words), expected) << step;
    if (!skips(step, rank.rank))
      bags.backward({handle->gradient(0, gradient.data(), 0)}, {{.learning_rate = 1}});
  }
  bags.ranks_without_batch(*next);
  bags.flush();
}

TEST(EmbeddingBags, LookupsSeeExactlyTheUpdatesIssuedBeforeThem) {
  using enum em::Sharding;
  for (const auto sharding : {kTable, kRow, kColumn, kReplicated}) {
    for (const int staleness : {0, 1}) {
      run_ranks({.size = 2 + 2 * staleness, .tiny = true},
                [&](Rank& rank) { train_against_a_model(rank, sharding, staleness); });
    }
  }
}

// Rank r looks up the rows from r on, and gives each the gradient `size`, which is 1 after the
// division by the ranks. The batch is large enough for three threads.
TEST(EmbeddingBags, ThreadsAccumulateAndStepLikeOne) {
  constexpr int kRows = 9000;
  constexpr int kDim = 128;
  run_ranks({.size = 2}, [&](Rank& rank) {
    const em::Table table = {"t", kRows, kDim, {"t"}, em::Sharding::kColumn};
    em::Bags bags(communicator_of(rank), em::ShardingPlan({table}, detail::Rule::kSgd, 2), "tables",
                  em::UpdateTime::kStep);
    bags.set_threads(3);
    std::vector<std::int64_t> ids(kRows - rank.rank);
    std::iota(ids.begin(), ids.end(), rank.rank);
    const std::vector<std::int64_t> lengths = {std::ssize(ids)};
    const auto look_up = [&] {
      auto handle = bags.send({{{{.pooling = em::Pooling::kNone}, ids, lengths}}}, false);
      bags.forward(handle);
      return handle;
    };
    const Floats gradient(kDim, 2);
    for (int i = 0; i < 2; ++i) bags.backward({look_up()->gradient(0, gradient.data(), 0)}, {});
    EXPECT_EQ(bags.gradient_norms({0}, 1)[0], (4 * kRows - 2) * kDim);
    bags.scale_gradients({0}, 0.5);
    bags.step(std::vector<em::UpdateSettings>{{.learning_rate = 3}});
    const em::WordBuffer rows = bags.outputs(*look_up())[0];
    Floats expected(rows.words, -6);
    if (rank.rank == 0) std::fill_n(expected.begin(), kDim, -3);
    EXPECT_TRUE(std::ranges::equal(std::span(rows.floats(), rows.words), expected));
    bags.flush();
  });
}

}  // namespace
}  // namespace stretto::test
