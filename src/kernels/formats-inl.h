// How each dtype is loaded into the lanes that it is computed in, and stored back.
// Highway compiles this file once for each instruction set, hence the toggling guard.
#if defined(STRETTO_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef STRETTO_FORMATS_INL_H
#undef STRETTO_FORMATS_INL_H
#else
#define STRETTO_FORMATS_INL_H
#endif

#include "kernels/targets.h"
// Highway must come after the choice of its targets.
#include <hwy/highway.h>

#include <cstdint>
#include <limits>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace stretto::detail::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// CPUs differ in which NaN's payload an instruction keeps, so every NaN in a result is replaced by
// the default quiet NaN.
template <class D>
HWY_INLINE hn::Vec<D> one_nan(D d, hn::Vec<D> v) {
  using T = hn::TFromD<D>;
  if constexpr (std::is_floating_point_v<T>) {
    return hn::IfThenElse(hn::Eq(v, v), v, hn::Set(d, std::numeric_limits<T>::quiet_NaN()));
  } else {
    return v;
  }
}

template <class T>
struct Plain {
  using Stored = T;
  using Lane = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const T* from) {
    return hn::LoadU(d, from);
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> round(D /*d*/, hn::Vec<D> v) {
    return v;
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, T* to) {
    hn::StoreU(one_nan(d, v), d, to);
  }
};

// A 16-bit float that is computed as float32. `Bits` converts between float32 lanes and 32-bit
// lanes that hold the 16 bits.
template <class Bits>
struct Half {
  using Stored = std::uint16_t;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    const hn::RebindToUnsigned<D> du;
    return Bits::widen(d, hn::PromoteTo(du, hn::LoadU(hn::Rebind<Stored, D>(), from)));
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> round(D d, hn::Vec<D> v) {
    return Bits::widen(d, Bits::narrow(d, one_nan(d, v)));
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, Stored* to) {
    const hn::Rebind<Stored, D> d16;
    const auto bits = hn::BitCast(hn::RebindToSigned<D>(), Bits::narrow(d, one_nan(d, v)));
    hn::StoreU(hn::DemoteTo(d16, bits), d16, to);
  }
};

// Rounds the bits above the low `kBits` to nearest even. Highway 1.0 truncates instead.
template <int kBits, class DU>
HWY_INLINE hn::Vec<DU> add_rounding(DU du, hn::Vec<DU> bits) {
  const auto odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(du, 1));
  const auto below_half = hn::Set(du, (1U << (kBits - 1)) - 1);
  return hn::Add(hn::Add(bits, below_half), odd);
}

template <int kBits, class DU>
HWY_INLINE hn::Vec<DU> shift_rounding(DU du, hn::Vec<DU> bits) {
  return hn::ShiftRight<kBits>(add_rounding<kBits>(du, bits));
}

struct BFloat16Bits {
  template <class D, class V>
  static HWY_INLINE hn::Vec<D> widen(D d, V bits) {
    return hn::BitCast(d, hn::ShiftLeft<16>(bits));
  }
  template <class D>
  static HWY_INLINE auto narrow(D /*d*/, hn::Vec<D> v) {
    const hn::RebindToUnsigned<D> du;
    return shift_rounding<16>(du, hn::BitCast(du, v));
  }
};

#if HWY_TARGET == HWY_AVX3
// Rounds with the instruction of AVX-512 BF16, and returns false if that would give other bits: it
// flushes denormals and keeps a NaN's payload. Highway 1.0 has no target for it, hence the
// assembly.
HWY_INLINE bool store_alternating_natively(__m512 even, __m512 odd, std::uint16_t* to) {
  constexpr int kNanOrDenormal = 0xa1;
  if (!__builtin_cpu_supports("avx512bf16") ||
      _kortestz_mask16_u8(_mm512_fpclass_ps_mask(even, kNanOrDenormal),
                          _mm512_fpclass_ps_mask(odd, kNanOrDenormal)) == 0) {
    return false;
  }
  __m512i halves;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(halves) : "v"(even), "v"(odd));
  const __m512i interleaving =
      _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                       21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  _mm512_storeu_si512(to, _mm512_permutexvar_epi16(interleaving, halves));
  return true;
}
#elif HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON
// Rounds with Arm's BFCVTN, and returns false if this CPU does not have it.
HWY_INLINE bool store_alternating_natively(float32x4_t even, float32x4_t odd, std::uint16_t* to) {
  if (!kHasArmBFloat16) return false;
  const hn::Full128<float> d;
  register float32x4_t first asm("v0") = one_nan(d, hn::Vec128<float>(even)).raw;
  register float32x4_t second asm("v1") = one_nan(d, hn::Vec128<float>(odd)).raw;
  // `bfcvtn v0.4h, v0.4s` and `bfcvtn v1.4h, v1.4s`, which an assembler for Armv8.0 does not know.
  asm volatile(".inst 0x0ea16800\n.inst 0x0ea16821" : "+w"(first), "+w"(second));
  vst1q_u16(to, vzip1q_u16(vreinterpretq_u16_f32(first), vreinterpretq_u16_f32(second)));
  return true;
}
#endif

// The extra methods convert between one vector of bfloat16 and two of float32, which hold its even
// and its odd elements. Each element stays in its 32-bit word, so a shift or a mask widens it, with
// none of the shuffles that `load` and `store` need.
struct BFloat16 : Half<BFloat16Bits> {
#if HWY_TARGET != HWY_SCALAR
  template <class D>
  static HWY_INLINE hn::Vec<D> load_alternate(D d, const Stored* from, bool odd) {
    const hn::RebindToUnsigned<D> du;
    const auto words = hn::BitCast(du, hn::LoadU(hn::Repartition<Stored, D>(), from));
    return hn::BitCast(d, odd ? hn::And(words, hn::Set(du, 0xffff0000)) : hn::ShiftLeft<16>(words));
  }
  template <class D>
  static HWY_INLINE void store_alternating(D d, hn::Vec<D> even, hn::Vec<D> odd, Stored* to) {
#if HWY_TARGET == HWY_AVX3 || (HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON)
    if (HWY_LIKELY(store_alternating_natively(even.raw, odd.raw, to))) return;
#endif
    const hn::RebindToUnsigned<D> du;
    const hn::Repartition<Stored, D> d16;
    const auto high = add_rounding<16>(du, hn::BitCast(du, one_nan(d, odd)));
    const auto low = BFloat16Bits::narrow(d, one_nan(d, even));
    hn::StoreU(hn::BitCast(d16, hn::OrAnd(low, high, hn::Set(du, 0xffff0000))), d16, to);
  }
#endif
};

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

struct Float16 {
  using Stored = hwy::float16_t;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const Stored* from) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<Stored, D>(), from));
  }
  template <class D>
  static HWY_INLINE hn::Vec<D> round(D d, hn::Vec<D> v) {
    return hn::PromoteTo(d, hn::DemoteTo(hn::Rebind<Stored, D>(), v));
  }
  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, Stored* to) {
    const hn::Rebind<Stored, D> d16;
    hn::StoreU(hn::DemoteTo(d16, one_nan(d, v)), d16, to);
  }
};

#else

// Without the instructions, Highway 1.0 converts neither infinities nor NaN, and truncates.
struct Float16Bits {
  template <class D, class V>
  static HWY_INLINE hn::Vec<D> widen(D d, V bits) {
    const hn::RebindToUnsigned<D> du;
    const auto sign = hn::ShiftLeft<16>(hn::And(bits, hn::Set(du, 0x8000)));
    const auto shifted = hn::ShiftLeft<13>(hn::And(bits, hn::Set(du, 0x7fff)));
    const auto scaled = hn::Mul(hn::BitCast(d, shifted), hn::Set(d, 0x1p112F));
    const auto special = hn::BitCast(d, hn::Or(shifted, hn::Set(du, 0x7f800000)));
    return hn::Or(hn::IfThenElse(hn::Lt(scaled, hn::Set(d, 0x1p16F)), scaled, special),
                  hn::BitCast(d, sign));
  }
  template <class D>
  static HWY_INLINE auto narrow(D d, hn::Vec<D> v) {
    const hn::RebindToUnsigned<D> du;
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(du, v)), hn::Set(du, 0x8000));
    const auto size = hn::Abs(v);
    const auto when = [&](auto mask, auto yes, auto no)
                          HWY_ATTR { return hn::IfThenElse(hn::RebindMask(du, mask), yes, no); };
    // Adding 0.5 rounds to a multiple of 2^-24, which is the spacing of float16's denormals.
    const auto half = hn::Set(d, 0.5F);
    const auto denormal = hn::Sub(hn::BitCast(du, hn::Add(size, half)), hn::BitCast(du, half));
    auto bits = shift_rounding<13>(du, hn::Sub(hn::BitCast(du, size), hn::Set(du, 112U << 23)));
    bits = when(hn::Lt(size, hn::Set(d, 0x1p-14F)), denormal, bits);
    bits = when(hn::Lt(size, hn::Set(d, 0x1p16F)), bits, hn::Set(du, 0x7c00));
    return hn::Or(when(hn::Eq(v, v), bits, hn::Set(du, 0x7e00)), sign);
  }
};
using Float16 = Half<Float16Bits>;

#endif

}  // namespace stretto::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
