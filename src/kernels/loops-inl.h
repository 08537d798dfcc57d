// The reduction loops. Highway compiles this file once for each instruction set.
#if defined(STRETTO_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STRETTO_LOOPS_INL_H
#undef STRETTO_LOOPS_INL_H
#else
#define STRETTO_LOOPS_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>
#include <type_traits>

#include "base/numbers.h"
#include "kernels/float_mode.h"
#include "kernels/formats-inl.h"
#include "kernels/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace stretto::detail::HWY_NAMESPACE {

// For floats, min and max keep the earlier of two equal values (-0 and +0) and any NaN. The CPUs'
// own instructions disagree on both.
template <ReduceOp kOp, class V>
HWY_INLINE V combine(V a, V b) {
  constexpr bool kFloat = std::is_floating_point_v<hn::TFromV<V>>;
  if constexpr (kOp == ReduceOp::kProduct) {
    return hn::Mul(a, b);
  } else if constexpr (kOp == ReduceOp::kMin && kFloat) {
    return hn::IfThenElse(hn::Or(hn::Lt(b, a), hn::IsNaN(b)), b, a);
  } else if constexpr (kOp == ReduceOp::kMax && kFloat) {
    return hn::IfThenElse(hn::Or(hn::Gt(b, a), hn::IsNaN(b)), b, a);
  } else if constexpr (kOp == ReduceOp::kMin) {
    return hn::Min(a, b);
  } else if constexpr (kOp == ReduceOp::kMax) {
    return hn::Max(a, b);
  } else if constexpr (kOp == ReduceOp::kBitAnd) {
    return hn::And(a, b);
  } else if constexpr (kOp == ReduceOp::kBitOr) {
    return hn::Or(a, b);
  } else if constexpr (kOp == ReduceOp::kBitXor) {
    return hn::Xor(a, b);
  } else {
    return hn::Add(a, b);
  }
}

// Reduces `kUnroll` vectors at a time from `i` on, while they fit, and returns where it stopped.
template <class Format, ReduceOp kOp, int kUnroll, class D>
HWY_INLINE std::size_t reduce_vectors(D d, const ReduceArgs args, std::size_t i, std::size_t end) {
  using Stored = typename Format::Stored;
  using Lane = typename Format::Lane;
  const std::size_t lanes = hn::Lanes(d);
  // Every operation is lane by lane, so the elements may be in any lanes, if all arrays agree.
  constexpr bool kAlternates =
      kUnroll % 2 == 0 && requires { Format::load_alternate(d, nullptr, false); };
  const auto load_from = [&](const std::byte* array, int u) HWY_ATTR {
    const Stored* const first = reinterpret_cast<const Stored*>(array) + i;
    if constexpr (kAlternates) {
      return Format::load_alternate(d, first + (u - u % 2) * lanes, u % 2 == 1);
    } else {
      return Format::load(d, first + u * lanes);
    }
  };
  const auto load = [&](int source, int u) HWY_ATTR {
    const auto v = load_from(args.sources[source], u);
    if constexpr (kOp == ReduceOp::kPremulSum) {
      return hn::Mul(v, hn::Set(d, static_cast<Lane>(args.factors[source])));
    } else {
      return v;
    }
  };
  for (; i + kUnroll * lanes <= end; i += kUnroll * lanes) {
    if (kUnroll > 1 && args.ahead != 0) {
      for (std::size_t at = 0; at < kUnroll * lanes * sizeof(Stored); at += kCacheLineBytes)
        __builtin_prefetch(args.out + args.ahead + i * sizeof(Stored) + at, 0, 2);
    }
    hn::Vec<D> totals[kUnroll];
#pragma GCC unroll 4
    for (int u = 0; u < kUnroll; ++u) totals[u] = load(0, u);
    for (int source = 1; source < args.source_count; ++source) {
#pragma GCC unroll 4
      for (int u = 0; u < kUnroll; ++u) {
        totals[u] = combine<kOp>(totals[u], load(source, u));
      }
    }
#pragma GCC unroll 4
    for (int u = 0; u < kUnroll; ++u) {
      if constexpr (kOp == ReduceOp::kAvg) {
        totals[u] = hn::Div(
            totals[u],
            hn::Set(d, static_cast<Lane>(args.divisor > 0 ? args.divisor : args.source_count)));
      } else if (args.residual != nullptr) {
        totals[u] = combine<kOp>(Format::round(d, totals[u]), load_from(args.residual, u));
      }
      Stored* const out = reinterpret_cast<Stored*>(args.out) + i + u * lanes;
      if constexpr (!kAlternates) {
        Format::store(d, totals[u], out);
      } else if (u % 2 == 1) {
        Format::store_alternating(d, totals[u - 1], totals[u], out - lanes);
      }
    }
  }
  return i;
}

// An element has `kParts` lanes: two if it is complex.
template <class Format, ReduceOp kOp, int kParts = 1>
void reduce_lanewise(const ReduceArgs& args, std::size_t begin, std::size_t end) {
  using Lane = typename Format::Lane;
  const StandardFloatMode mode;
  std::size_t i = begin * kParts;
  end *= kParts;
  if (end - i >= hn::MaxLanes(hn::ScalableTag<Lane>())) {
    i = reduce_vectors<Format, kOp, 4>(hn::ScalableTag<Lane>(), args, i, end);
    i = reduce_vectors<Format, kOp, 1>(hn::ScalableTag<Lane>(), args, i, end);
  }
  reduce_vectors<Format, kOp, 1>(hn::CappedTag<Lane, 1>(), args, i, end);
}

template <class Format>
void complex_product(const ReduceArgs& args, std::size_t begin, std::size_t end) {
  using Stored = typename Format::Stored;
  const StandardFloatMode mode;
  const hn::CappedTag<typename Format::Lane, 1> d;
  const auto load = [&](int source, std::size_t at) HWY_ATTR {
    return Format::load(d, reinterpret_cast<const Stored*>(args.sources[source]) + at);
  };
  for (std::size_t at = 2 * begin; at < 2 * end; at += 2) {
    auto real = load(0, at);
    auto imaginary = load(0, at + 1);
    for (int source = 1; source < args.source_count; ++source) {
      const auto x = load(source, at);
      const auto y = load(source, at + 1);
      const auto next_real = hn::Sub(hn::Mul(real, x), hn::Mul(imaginary, y));
      imaginary = hn::Add(hn::Mul(real, y), hn::Mul(imaginary, x));
      real = next_real;
    }
    Format::store(d, real, reinterpret_cast<Stored*>(args.out) + at);
    Format::store(d, imaginary, reinterpret_cast<Stored*>(args.out) + at + 1);
  }
}

// What CPUs have no vector instruction for: the product of bytes, and the mean of integers, which
// is exact and then truncated toward zero.
template <class T, ReduceOp kOp>
void reduce_integers(const ReduceArgs& args, std::size_t begin, std::size_t end) {
  using Wide = std::conditional_t<sizeof(T) == 8, __int128_t, std::int64_t>;
  for (std::size_t i = begin; i < end; ++i) {
    Wide total = kOp == ReduceOp::kProduct ? 1 : 0;
    for (int source = 0; source < args.source_count; ++source) {
      T value;
      std::memcpy(&value, args.sources[source] + i * sizeof(T), sizeof(T));
      total = kOp == ReduceOp::kProduct ? static_cast<T>(total * value) : total + value;
    }
    const auto result = static_cast<T>(kOp == ReduceOp::kAvg ? total / args.source_count : total);
    std::memcpy(args.out + i * sizeof(T), &result, sizeof(T));
  }
}

}  // namespace stretto::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
