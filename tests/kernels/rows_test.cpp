#include "kernels/rows.h"

#include <cmath>
#include <random>

#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::Rule;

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

  double sum(std::size_t bag, std::size_t column) const {
    double total = 0;
    const std::size_t first = bag == 2 ? 1 : 0;
    for (std::size_t i = first; i < first + lengths[bag]; ++i)
      total += weights[i] * rows[i][column];
    return total;
  }

  Floats updated(const detail::RowKernels& kernels, Rule rule) const {
    Floats table(5 * width, 1);
    Floats state(5 * width, 2);
    kernels.update(sums(), {rule, 0.5, 0.25, table.data(), state.data(), ids.data()});
    return table;
  }

  std::size_t width;
  Floats source;
  Floats weights;
  std::vector<const float*> rows;
  std::vector<std::uint32_t> lengths = {0, 1, 20};
  std::vector<std::uint32_t> ids = {4, 0, 2};
};

TEST(Rows, UpdatesFollowTheirFormulasWithTheSameBitsOnEveryInstructionSet) {
  for (const std::size_t width : {1, 3, 8, 16, 33, 64, 101}) {
    const RowCase given(width);
    for (const Rule rule : {Rule::kSgd, Rule::kAdagrad, Rule::kRowwiseAdagrad}) {
      const Floats table = given.updated(detail::row_kernels()[0], rule);
      for (const auto& other : detail::row_kernels()) EXPECT_EQ(given.updated(other, rule), table);
      for (std::size_t bag = 0; bag < 3; ++bag) {
        double mean = 0;
        for (std::size_t c = 0; c < width; ++c) {
          mean += std::pow(given.sum(bag, c), 2) / static_cast<double>(width);
        }
        for (std::size_t c = 0; c < width; ++c) {
          const double g = given.sum(bag, c);
          const double root = std::sqrt(2 + (rule == Rule::kAdagrad ? g * g : mean)) + 0.25;
          EXPECT_NEAR(table[given.ids[bag] * width + c],
                      1 - 0.5 * g / (rule == Rule::kSgd ? 1 : root), 1e-5);
          EXPECT_EQ(table[3 * width + c], 1);
        }
      }
    }
  }
}

}  // namespace
}  // namespace stretto::test
