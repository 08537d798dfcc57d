#include <algorithm>

#include "pipeline/balance.h"
#include "pipeline/build.h"
#include "pipeline/csv.h"
#include "pipeline/draw.h"
#include "pipeline/random_schedule.h"
#include "support/testing.h"

namespace stretto::test {
namespace {

namespace pp = detail::pipeline;

std::string fault_in(const std::string& csv) {
  return message_of(ErrorKind::kInvalidArgument, [&] { pp::read_csv(csv); });
}

std::string cleaned(const std::string& csv) { return pp::write_csv(pp::read_csv(csv)); }

TEST(ScheduleCheck, NamesTheRankTheCellAndTheReason) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"0F0,0F1,0B0", "rank 0, cell 2 (0F1): 0B1 is missing"},
      {"0F0,0I0", "rank 0, cell 2 (0I0): 0W0 is missing"},
      {"0F0,0B0\n1B0", "rank 1, cell 1 (1B0): 1F0 is missing"},
      {"0F1,0B1", "rank 0: 0F0 is missing"},
      {"0F0,0B0\n2F0,2B0", "stage 1 is missing"},
      {"0F0,,0F0,0B0", "rank 0, cell 3 (0F0): repeated; rank 0, cell 1"},
      {"0F0,0I0,0W0,0B0", "rank 0, cell 4 (0B0): repeated"},
      {"0F0,0F1,0B0,0B1,0W1", "rank 0, cell 5 (0W1): repeated"},
      {"0F0,0W0,0I0", "rank 0, cell 2 (0W0): W before I"},
      {"0B0,0F0", "rank 0, cell 1 (0B0): B before F"},
      {"0F0\n0B0", "rank 1, cell 1 (0B0): stage 0 is already on rank 0"},
      {"0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1",
       "cycle: rank 0, cell 2 (0B0) waits for rank 1, cell 3 (1B0); rank 1, cell 2 (1F1) waits for "
       "rank 0, cell 3 (0F1)"},
      {"1F0,0F0,1B0,0B0", "rank 0, cell 1 (1F0) waits for rank 0, cell 2 (0F0)"},
      {"0F0,(0F1;0B0)OVERLAP_F_B,0B1\n1F0,1F1,1B0,1B1", "deadlock"},
      {"0F0,0SEND_F0,0RECV_B0,0B0\n1F0,1B0,1SEND_B0", "(1F0): 1RECV_F0 is missing"},
      {"0SEND_F0,0F0,0RECV_B0,0B0\n1RECV_F0,1F0,1B0,1SEND_B0", "(0SEND_F0): must come after"},
      {"0F0,0RECV_B0,0B0,0SEND_F0\n1RECV_F0,1F0,1B0,1SEND_B0", "deadlock"},
      {"0F0,0WAIT_SEND_F0,0SEND_F0,0RECV_B0,0B0\n1RECV_F0,1F0,1B0,1SEND_B0", "no such send"},
      {"0F0,0SEND_F0,0B0", "there is no stage on another rank"},
      {"0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\n"
       "1RECV_F1,1RECV_F0,1F0,1F1,1B0,1SEND_B0,1B1,1SEND_B1",
       "cell 2 (1RECV_F0): receives are in another order"},
      {"0F0,0I0,0REDUCE_GRAD,0W0", "before its stage's last backward"},
      {"0F0,0X0", R"(rank 0, cell 2: "0X0" is not an action)"},
      {"0F0,0B", R"("0B" is not an action)"},
      {"0F0,(0F1;)OVERLAP_F_B", "is not an action"},
      {"\n,,\n", "no cells"},
      {"0F99999999999999999999", "at most 16384 stages and 65536 microbatches"},
      {"9999F9999", "stages times microbatches"},
  };
  for (const auto& [csv, fault] : cases) EXPECT_THAT(fault_in(csv), HasSubstr(fault)) << csv;
}

TEST(ScheduleCsv, ReadsWhatSpreadsheetsSave) {
  const std::string clean = "0F0,(0F1;0B0)OVERLAP_F_B,0I1,0W1\n1F0,1B0,1F1,1B1\n";
  for (const std::string& saved : std::vector<std::string>{
           "My plan\nrank 0,0F0,(0F1,0B0)OVERLAP_F_B,0I1,0W1\nrank 1,1F0,1B0,1F1,1B1",
           "0F0,(0F1;0B0)OVERLAP_F_B,0I1,0W1\r\n\r\n,,,\r\n,1F0,1B0,1F1,1B1,,\r\n",
           "sep=;\r0f0;\"(0f1;0b0)overlap_f_b\";0i1;0w1\r1f0;1b0;1f1;1b1",
           " 0F0 ; ( 0F1 ; 0B0 )OVERLAP_F_B;0I1\t0W1\n1F0; 1B0; 1F1; 1B1\n",
           "0F0,(0F1;0BW0)OVERLAP_F_B,0B1,0W1\n1F0,1BW0,1F1,1BW1\n"}) {
    EXPECT_EQ(cleaned(saved), clean);
  }
  EXPECT_EQ(cleaned("0F0,0B0,0W0"), "0F0,0I0,0W0\n");
}

TEST(ScheduleCsv, RandomSchedulesSurviveBothForms) {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const pp::Schedule schedule(random_rows(random, 1 + round % 4));
    const std::string csv = pp::write_csv(schedule);
    const pp::Schedule lowered = pp::read_csv(pp::write_csv(
        schedule, round % 3 == 0 ? pp::CsvFormat::kTransfers : pp::CsvFormat::kWaits));
    EXPECT_EQ(pp::write_csv(lowered), csv);
    const pp::Costs costs = {.stages = {{3, 2, 1, 0.5}}};
    EXPECT_EQ(simulate(lowered, costs).makespan, simulate(schedule, costs).makespan);
  }
}

TEST(ScheduleBuilders, AreValidAtEverySize) {
  for (const std::string_view kind : pp::schedule_kinds()) {
    for (int ranks = 1; ranks <= 7 && kind != "auto"; ++ranks) {
      for (int microbatches = 1; microbatches <= 23; ++microbatches) {
        EXPECT_EQ(pp::build(kind, {ranks, microbatches}).microbatches(), microbatches);
        if (kind != "interleaved") continue;
        for (const int each : {1, 3, 4}) {
          EXPECT_EQ(pp::build(kind, {ranks, microbatches, each}).stages(), ranks * each);
        }
      }
    }
  }
}

TEST(ScheduleBuilders, MeetTheirClosedForms) {
  const auto play = [](std::string_view kind) { return simulate(pp::build(kind, {4, 10}), {}); };
  EXPECT_EQ(play("gpipe").makespan, 39);
  EXPECT_THAT(play("gpipe").peak_memory, Each(10));
  EXPECT_THAT(play("1f1b").peak_memory, ElementsAre(4, 3, 2, 1));
  EXPECT_THAT(play("zb-h1").peak_memory, ElementsAre(4, 3.5, 3, 2.5));
  EXPECT_THAT(play("zb-h2").peak_memory, ElementsAre(7, 6, 5, 4));
  EXPECT_EQ(play("zb-h2").bubble_rate, 0);
  EXPECT_EQ(play("zbv").bubble_rate, 0);
  EXPECT_THAT(play("zbv").peak_memory, Each(8));
  EXPECT_EQ(play("dualpipev").makespan, 66);
  EXPECT_EQ(std::ranges::max(play("dualpipev").peak_memory), 9);
}

TEST(ScheduleBuilders, VHalfAndVMinKeepToTheirMemoryAndTheirBubbles) {
  for (int ranks = 2; ranks <= 12; ++ranks) {
    const int microbatches = 4 * ranks;
    pp::BuildOptions options = {ranks, microbatches};
    options.costs.weight_memory = 1;
    const auto play = [&](std::string_view kind) {
      return simulate(pp::build(kind, options), options.costs);
    };
    const pp::Simulation half = play("v-half");
    const pp::Simulation least = play("v-min");
    EXPECT_LE(std::ranges::max(half.peak_memory), 2 * ((ranks + 2) / 2)) << ranks;
    EXPECT_LE(std::ranges::max(least.peak_memory), 2 * ((ranks + 4) / 3)) << ranks;
    // 1F1B idles for 6 * (ranks - 1) at these costs. The paper gives a half and two thirds of that.
    EXPECT_LE(half.makespan - 6 * microbatches, 3 * ranks) << ranks;
    EXPECT_LE(least.makespan - 6 * microbatches, 4 * ranks) << ranks;
  }
}

TEST(AutoSchedule, WithTwoStagesKeepsToAnyLimitAndBeatsTheKindsThatFit) {
  const pp::Costs costs = {{{14.4, 14.4, 9.7, 1.6}}, 0.45};
  for (const double memory : {2.0, 3.5, 4.0, 6.0, 8.0, 11.0}) {
    const pp::BuildOptions options = {4, 6, 2, costs, memory};
    const pp::Schedule schedule = pp::build("auto", options);
    const pp::Simulation found = simulate(schedule, costs);
    EXPECT_THAT(schedule.stages_of(1), ElementsAre(1, 6));
    EXPECT_LE(std::ranges::max(found.peak_memory), memory + 1e-9);
    for (const std::string_view kind : {"v-min", "v-half", "zbv"}) {
      const pp::Simulation other = simulate(pp::build(kind, {4, 6}), costs);
      if (std::ranges::max(other.peak_memory) > memory) continue;
      EXPECT_LE(found.longest_span, other.longest_span + 1e-3) << kind << " in " << memory;
    }
  }
}

TEST(Balance, GivesTheRankWithALargeHeadFewerLayers) {
  std::vector<double> costs(12, 1);
  costs.front() = 0;
  costs.back() = 4;
  EXPECT_THAT(balance_stages(costs, pp::build("1f1b", {2, 1})), ElementsAre(0, 8, 12));
  EXPECT_THAT(balance_stages(costs, pp::build("zbv", {2, 1})),
              testing::AnyOf(ElementsAre(0, 4, 7, 11, 12), ElementsAre(0, 4, 8, 11, 12)));
  EXPECT_THAT(balance_stages({9, 1, 1}, pp::build("1f1b", {3, 1})), ElementsAre(0, 1, 2, 3));
}

// Qi et al., "Zero Bubble Pipeline Parallelism" (arXiv 2401.10241), tables 5 and 9; 8 ranks.
struct Published {
  int microbatches;
  pp::StageCost cost;
  double weight_memory;
  std::array<double, 4> rates;  // 1F1B, ZB-H1, ZB-H2, ZB-2p.
};

const std::array<Published, 6> kPublished = {{
    {24, {18.522, 18.086, 9.337, 0.601}, 0.3664, {.2431, .1585, .1083, .0433}},
    {32, {18.513, 18.086, 9.331, 0.626}, 0.3664, {.1985, .1242, .0837, .0039}},
    {64, {18.546, 18.097, 9.321, 0.762}, 0.3664, {.1240, .0674, .0444, .0026}},
    {24, {29.718, 29.444, 19.927, 0.527}, 0.4324, {.2347, .1323, .0698, .0029}},
    {32, {29.802, 29.428, 19.530, 0.577}, 0.4324, {.1898, .1045, .0559, .0022}},
    {64, {29.935, 29.621, 19.388, 0.535}, 0.4324, {.1091, .0554, .0294, .0010}},
}};

class PublishedRates : public testing::TestWithParam<Published> {};

TEST_P(PublishedRates, AreReproducedAndAutoMatchesTheirBest) {
  const auto& [microbatches, cost, weight_memory, rates] = GetParam();
  const pp::BuildOptions options = {8, microbatches, {}, {{cost}, weight_memory}, 16};
  const auto play = [&](std::string_view kind) {
    return simulate(pp::build(kind, options), options.costs);
  };
  EXPECT_NEAR(play("1f1b").bubble_rate, rates[0], 5e-5);
  EXPECT_NEAR(play("zb-h1").bubble_rate, rates[1], 5e-5);
  EXPECT_NEAR(play("zb-h2").bubble_rate, rates[2], 5e-5);
  const pp::Simulation best = play("auto");
  EXPECT_LT(best.bubble_rate, rates[3] + 5e-5);
  EXPECT_LE(std::ranges::max(best.peak_memory), 16 + 1e-9);
}

INSTANTIATE_TEST_SUITE_P(Paper, PublishedRates, testing::ValuesIn(kPublished),
                         [](const auto& row) { return cat("Row", row.index + 1); });

// Every order of one rank's actions that takes the microbatches in turn.
void all_rows(int stage, int microbatches, std::array<int, 3> done, pp::Row row,
              std::vector<pp::Row>& rows) {
  if (done[2] == microbatches) return rows.push_back(row);
  for (int kind = 0; kind < 3; ++kind) {
    if (done[kind] == (kind == 0 ? microbatches : done[kind - 1])) continue;
    row.push_back({stage, static_cast<pp::Kind>(kind), done[kind]++});
    all_rows(stage, microbatches, done, row, rows);
    row.pop_back();
    --done[kind];
  }
}

TEST(AutoSchedule, FindsTheOptimumOfSmallProblemsWithUnevenStages) {
  std::array<std::vector<pp::Row>, 2> rows;
  for (const int stage : {0, 1}) all_rows(stage, 3, {}, {}, rows.at(stage));
  std::vector<pp::Schedule> all;
  for (const pp::Row& first : rows[0]) {
    for (const pp::Row& second : rows[1]) {
      try {
        all.emplace_back(std::vector{first, second});
      } catch (const Error& deadlock) {
        ASSERT_THAT(deadlock.what(), HasSubstr("deadlock"));
      }
    }
  }
  std::mt19937 random(2);
  const auto draw = [&] { return static_cast<double>(random() % 10); };
  for (int round = 0; round < 12; ++round) {
    const pp::Costs costs = {{{draw(), draw(), draw(), draw() / 4}, {draw(), draw(), draw()}}};
    const double memory = 1 + 0.5 * (round % 5);
    double best = 1e9;
    for (const pp::Schedule& schedule : all) {
      const pp::Simulation result = simulate(schedule, costs);
      if (std::ranges::max(result.peak_memory) <= memory)
        best = std::min(best, result.longest_span);
    }
    const pp::Simulation found = simulate(pp::build("auto", {2, 3, {}, costs, memory}), costs);
    EXPECT_EQ(found.longest_span, best) << round;
    EXPECT_LE(std::ranges::max(found.peak_memory), memory);
  }
}

TEST(ScheduleDrawing, ShowsEachActionAtItsTime) {
  const pp::Schedule schedule = pp::read_csv("0F0,0B0\n1F0,1I0,1W0");
  EXPECT_THAT(draw_text(schedule, {}, 80, false),
              StartsWith("rank 0 0F0 ........0B0____ \nrank 1 ....1F0 1I0 1W0 ....\n"));
  EXPECT_THAT(draw_svg(schedule, {}), AllOf(HasSubstr(">1W0</text>"), HasSubstr("</svg>")));
}

TEST(Draw, AnSvgScalesAndMarksOverlappedPairs) {
  const std::string svg = draw_svg(pp::read_csv("0F0,(0F1;0B0)OVERLAP_F_B,0B1"), {});
  EXPECT_THAT(svg,
              testing::ContainsRegex("^<svg xmlns=\"[^\"]*\" viewBox=\"0 0 [0-9]+ [0-9]+\" font"));
  // The pair spans one forward and one whole backward, of 28 and 56 pixels.
  EXPECT_THAT(svg, HasSubstr(R"(<rect x="109" y="6" width="82" height="22" fill="none")"));
  EXPECT_THAT(svg, AllOf(HasSubstr(">5</text>"), HasSubstr(">idle</text>"),
                         HasSubstr(">overlapped pair</text>")));
}

}  // namespace
}  // namespace stretto::test
