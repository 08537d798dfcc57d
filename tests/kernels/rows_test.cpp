#include "kernels/rows.h"

#include <cmath>
#include <numeric>
#include <random>

#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::Rule;

constexpr float kDecay = 0.125;

// Three bags of 0, 1 and 20 weighted rows, which update rows 4, 0 and 2 of a table.
struct RowCase {
  explicit RowCase(std::size_t width) : width(width), source(21 * width), weights(21) {
    std::mt19937 random(width);
    std::uniform_real_distribution<float> number(-1, 1);
    for (Floats* values : {&source, &weights}) {
      for (float& value : *values) value = number(random);
    }
    for (std::size_t i = 0; i < weights.size(); ++i) rows.push_back(&source[i * width]);
  }

  detail::RowSums sums() const { return {lengths, rows, weights.data(), width}; }

  double gradient(std::size_t bag, std::size_t column) const {
    double total = kDecay;
    const std::size_t first = bag == 2 ? 1 : 0;
    for (std::size_t i = first; i < first + lengths[bag]; ++i)
      total += weights[i] * rows[i][column];
    return total;
  }

  Floats updated(const detail::RowKernels& kernels, Rule rule) const {
    Floats table(5 * width, 1);
    Floats state(5 * width, 2);
    Floats means(5 * width, 3);
    kernels.update(sums(), {rule, 0.5, 0.25, table.data(), state.data(), ids.data(), nullptr,
                            kDecay, means.data(), 0.5, 0.25});
    return table;
  }

  std::size_t width;
  Floats source;
  Floats weights;
  std::vector<const float*> rows;
  std::vector<std::uint32_t> lengths = {0, 1, 20};
  std::vector<std::uint32_t> ids = {4, 0, 2};
};

// For the state and the settings of RowCase::updated.
double direction(Rule rule, double g, double mean_square) {
  if (rule == Rule::kSgd) return g;
  if (rule == Rule::kAdam) return (3 + g) / 2 / (std::sqrt(0.75 * 2 + 0.25 * g * g) + 0.25);
  return g / (std::sqrt(2 + (rule == Rule::kAdagrad ? g * g : mean_square)) + 0.25);
}

TEST(Rows, UpdatesFollowTheirFormulasWithTheSameBitsOnEveryInstructionSet) {
  for (const std::size_t width : {1, 3, 8, 16, 33, 64, 101}) {
    const RowCase given(width);
    for (const Rule rule : {Rule::kSgd, Rule::kAdagrad, Rule::kRowwiseAdagrad, Rule::kAdam}) {
      const Floats table = given.updated(detail::row_kernels()[0], rule);
      for (const auto& other : detail::row_kernels()) EXPECT_EQ(given.updated(other, rule), table);
      for (std::size_t bag = 0; bag < 3; ++bag) {
        double mean = 0;
        for (std::size_t c = 0; c < width; ++c) {
          mean += std::pow(given.gradient(bag, c), 2) / static_cast<double>(width);
        }
        for (std::size_t c = 0; c < width; ++c) {
          EXPECT_NEAR(table[given.ids[bag] * width + c],
                      1 - 0.5 * direction(rule, given.gradient(bag, c), mean), 1e-5);
          EXPECT_EQ(table[3 * width + c], 1);
        }
      }
    }
  }
}

// A long call prefetches whole blocks of rows, and must read no id beyond its last.
TEST(Rows, UpdatingManyRowsAtOnceEqualsUpdatingEachAlone) {
  constexpr std::size_t kRows = 300;
  constexpr std::size_t kWidth = 19;
  Floats source(kRows * kWidth);
  std::iota(source.begin(), source.end(), 0);
  const std::vector<std::uint32_t> lengths(kRows, 1);
  std::vector<const float*> rows(kRows);
  std::vector<std::uint32_t> ids(kRows);
  for (std::size_t i = 0; i < kRows; ++i) {
    rows[i] = &source[i * kWidth];
    ids[i] = i * 7 % kRows;
  }
  const auto updated = [&](const detail::RowKernels& kernels, Rule rule, std::size_t at_once) {
    Floats table(source.size(), 1);
    Floats state(source.size(), 2);
    Floats means(source.size(), 3);
    for (std::size_t first = 0; first < kRows; first += at_once) {
      kernels.update({{&lengths[first], at_once}, {&rows[first], at_once}, nullptr, kWidth},
                     {rule, 0.5, 0.25, table.data(), state.data(), &ids[first], nullptr, kDecay,
                      means.data(), 0.5, 0.25});
    }
    return table;
  };
  for (const Rule rule : {Rule::kSgd, Rule::kAdagrad, Rule::kRowwiseAdagrad, Rule::kAdam}) {
    for (const auto& kernels : detail::row_kernels())
      EXPECT_EQ(updated(kernels, rule, kRows), updated(kernels, rule, 1));
  }
}

TEST(Rows, ScalingNoticesANumberThatIsNotFiniteInAnyColumn) {
  constexpr std::size_t kWidth = 35;
  for (const auto& kernels : detail::row_kernels()) {
    Floats row(kWidth, 3);
    Floats out(kWidth);
    EXPECT_TRUE(kernels.scale(row.data(), kWidth, 0.5, out.data()));
    EXPECT_THAT(out, Each(1.5));
    for (float& value : row) {
      for (const float bad : {INFINITY, -INFINITY, NAN}) {
        value = bad;
        EXPECT_FALSE(kernels.scale(row.data(), kWidth, 0.5, out.data()));
      }
      value = 3;
    }
  }
}

}  // namespace
}  // namespace stretto::test
