#include "kernels/reduce.h"

#include <bit>
#include <cfenv>
#include <cmath>
#include <complex>
#include <cstring>
#include <random>

#include "support/testing.h"

namespace stretto::test {
namespace {

using detail::InstructionSet;
using enum ReduceOp;

template <class T>
std::vector<T> reduce_with(const InstructionSet& set, DType dtype, ReduceOp op,
                           const std::vector<std::vector<T>>& sources,
                           const T* residual = nullptr) {
  std::vector<const std::byte*> pointers;
  std::vector<double> factors;
  for (const auto& source : sources) {
    pointers.push_back(reinterpret_cast<const std::byte*>(source.data()));
    factors.push_back(0.5 * static_cast<double>(pointers.size()));
  }
  std::vector<T> out(sources[0].size());
  const detail::ReduceArgs args = {reinterpret_cast<std::byte*>(out.data()), pointers.data(),
                                   static_cast<int>(pointers.size()), factors.data(),
                                   reinterpret_cast<const std::byte*>(residual)};
  // In two parts, so that vectors start at an odd element and both have a tail.
  const std::size_t count = out.size() * sizeof(T) / detail::size_of(dtype);
  set.kernel(dtype, op)(args, 0, count / 3);
  set.kernel(dtype, op)(args, count / 3, count);
  return out;
}

template <class T>
std::vector<std::vector<T>> random_bits(int sources, std::size_t count) {
  std::mt19937_64 random(count);
  std::vector<std::vector<T>> values(sources, std::vector<T>(count));
  for (auto& source : values) {
    for (T& value : source) value = static_cast<T>(random());
  }
  return values;
}

// A 16-bit float, converted by arithmetic and not by moving bits.
struct HalfFormat {
  double decode(std::uint16_t bits) const {
    const int exponent = (bits & 0x7fff) >> mantissa_bits;
    const int mantissa = bits & ((1 << mantissa_bits) - 1);
    double size = std::ldexp(mantissa + (exponent > 0 ? 1 << mantissa_bits : 0),
                             std::max(exponent, 1) - bias - mantissa_bits);
    if (exponent == 2 * bias + 1) size = mantissa == 0 ? INFINITY : NAN;
    return bits >> 15 != 0 ? -size : size;
  }

  std::uint16_t encode(double value) const {
    const int infinity = (2 * bias + 1) << mantissa_bits;
    if (std::isnan(value)) return infinity | 1 << (mantissa_bits - 1);
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value) || value == 0) return sign | (value == 0 ? 0 : infinity);
    const int exponent = std::max(std::ilogb(value), 1 - bias);
    const auto steps =
        static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), mantissa_bits - exponent)));
    return sign | std::min(((exponent + bias - 1) << mantissa_bits) + steps, infinity);
  }

  DType dtype;
  int mantissa_bits;
  int bias;
};

template <class T>
T fold_floats(ReduceOp op, const std::vector<T>& values) {
  T total = op == kPremulSum ? values[0] * T(0.5) : values[0];
  for (std::size_t i = 1; i < values.size(); ++i) {
    const T value = op == kPremulSum ? values[i] * (T(0.5) * static_cast<T>(i + 1)) : values[i];
    if (op == kMin || op == kMax) {
      if (std::isnan(value) || (op == kMin ? value < total : value > total)) total = value;
    } else {
      total = op == kProduct ? total * value : total + value;
    }
  }
  if (op == kAvg) total /= static_cast<T>(values.size());
  return std::isnan(total) ? std::numeric_limits<T>::quiet_NaN() : total;
}

class EveryInstructionSet : public testing::TestWithParam<InstructionSet> {
 protected:
  template <class Float, class Bits>
  void check_floats(DType dtype) {
    auto sources = random_bits<Bits>(3, 4001);
    const std::array<Float, 6> special = {0.0, -0.0, INFINITY, -INFINITY, NAN, 1};
    for (int i = 0; i < 216; ++i) {
      for (int s = 0, rest = i; s < 3; ++s, rest /= 6)
        sources[s][i] = std::bit_cast<Bits>(special[rest % 6]);
    }
    for (const ReduceOp op : {kSum, kAvg, kProduct, kMin, kMax, kPremulSum}) {
      const auto out = reduce_with(GetParam(), dtype, op, sources);
      for (std::size_t i = 0; i < out.size(); ++i) {
        const auto at = [&](int source) { return std::bit_cast<Float>(sources[source][i]); };
        ASSERT_EQ(out[i], std::bit_cast<Bits>(fold_floats<Float>(op, {at(0), at(1), at(2)})))
            << detail::name_of(op) << " at " << i;
      }
    }
  }

  template <class T>
  void check_integers() {
    const auto sources = random_bits<T>(3, 1003);
    for (const ReduceOp op : {kSum, kAvg, kProduct, kMin, kMax, kBitAnd, kBitOr, kBitXor}) {
      const auto out = reduce_with(GetParam(), detail::dtype_of<T>(), op, sources);
      for (std::size_t i = 0; i < out.size(); ++i) {
        const __int128_t a = +sources[0][i];
        const __int128_t b = +sources[1][i];
        const __int128_t c = +sources[2][i];
        const auto product = static_cast<__int128_t>(static_cast<__uint128_t>(a) * b * c);
        const std::array by_op = {
            a + b + c,           (a + b + c) / 3, product,   std::min({a, b, c}),
            std::max({a, b, c}), a & b & c,       a | b | c, a ^ b ^ c};
        ASSERT_EQ(out[i], static_cast<T>(by_op.at(static_cast<int>(op)))) << detail::name_of(op);
      }
    }
  }
};

TEST_P(EveryInstructionSet, FloatsFoldInRankOrderAndKeepNaN) {
  check_floats<float, std::uint32_t>(DType::kFloat32);
  check_floats<double, std::uint64_t>(DType::kFloat64);
}

TEST_P(EveryInstructionSet, IntegersWrapAndAverageExactly) {
  check_integers<std::int8_t>();
  check_integers<std::uint8_t>();
  check_integers<std::int16_t>();
  check_integers<std::uint16_t>();
  check_integers<std::int32_t>();
  check_integers<std::uint32_t>();
  check_integers<std::int64_t>();
  check_integers<std::uint64_t>();
}

TEST_P(EveryInstructionSet, HalvesAreComputedInFloat32AndRoundedOnce) {
  auto sources = random_bits<std::uint16_t>(3, 65537);
  for (std::size_t i = 0; i < sources[0].size(); ++i) {
    sources[0][i] = i;
    if (i % 2 == 0) sources[1][i] = i ^ (sources[1][i] & 0x8fff);  // Close enough to round.
  }
  const std::vector<std::uint16_t> residual(sources[1].rbegin(), sources[1].rend());
  for (const HalfFormat half :
       {HalfFormat{DType::kFloat16, 10, 15}, HalfFormat{DType::kBFloat16, 7, 127}}) {
    const auto fused = reduce_with(GetParam(), half.dtype, kSum, sources, residual.data());
    for (const ReduceOp op : {kSum, kAvg, kProduct, kMin, kMax, kPremulSum}) {
      const auto out = reduce_with(GetParam(), half.dtype, op, sources);
      for (std::size_t i = 0; i < out.size(); ++i) {
        const auto wide = [&](std::uint16_t bits) { return static_cast<float>(half.decode(bits)); };
        const Floats values = {wide(sources[0][i]), wide(sources[1][i]), wide(sources[2][i])};
        ASSERT_EQ(out[i], half.encode(fold_floats(op, values)))
            << detail::name_of(op) << " at " << i;
        if (op != kSum) continue;
        ASSERT_EQ(fused[i], half.encode(wide(out[i]) + wide(residual[i]))) << i;
      }
    }
  }
}

TEST_P(EveryInstructionSet, BoolsStayZeroOrOne) {
  using Bytes = std::vector<std::uint8_t>;
  const std::vector<Bytes> sources = {{0, 0, 1, 1}, {0, 1, 0, 1}};
  const auto reduce = [&](ReduceOp op) {
    return reduce_with(GetParam(), DType::kBool, op, sources);
  };
  for (const ReduceOp op : {kSum, kMax, kBitOr}) EXPECT_EQ(reduce(op), (Bytes{0, 1, 1, 1}));
  for (const ReduceOp op : {kProduct, kMin, kBitAnd}) EXPECT_EQ(reduce(op), (Bytes{0, 0, 0, 1}));
  EXPECT_EQ(reduce(kBitXor), (Bytes{0, 1, 1, 0}));
}

TEST_P(EveryInstructionSet, ComplexNumbersMultiplyAsSuch) {
  using Complex = std::complex<double>;
  const std::vector<std::vector<Complex>> sources = {std::vector(37, Complex(1, 2)),
                                                     std::vector(37, Complex(3, -4))};
  EXPECT_THAT(reduce_with(GetParam(), DType::kComplex128, kProduct, sources), Each(Complex(11, 2)));
  EXPECT_THAT(reduce_with(GetParam(), DType::kComplex128, kAvg, sources), Each(Complex(2, -1)));
}

TEST_P(EveryInstructionSet, TheThreadsRoundingModeChangesNothingAndIsRestored) {
  const std::vector<Floats> sources = {Floats(99, 1), Floats(99, 1e-10F)};
  std::fesetround(FE_UPWARD);
  const Floats out = reduce_with(GetParam(), DType::kFloat32, kSum, sources);
  const volatile float tiny = 1e-10F;
  const volatile float afterwards = 1 + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_THAT(out, Each(1));
  EXPECT_GT(afterwards, 1);
}

INSTANTIATE_TEST_SUITE_P(Kernels, EveryInstructionSet,
                         testing::ValuesIn(detail::instruction_sets().begin(),
                                           detail::instruction_sets().end()),
                         [](const auto& info) {
                           std::string name(info.param.name);
                           std::erase(name, '-');
                           return name;
                         });

}  // namespace
}  // namespace stretto::test
