#pragma once

// The instruction sets that Highway compiles for, and the choice among them. Include it before
// Highway. Only Highway's headers are used, so that nothing needs libhwy at run time.
#define HWY_IS_DEBUG_BUILD 0
#if defined(__x86_64__)
#define HWY_DISABLED_TARGETS ~(HWY_AVX3 | HWY_AVX2 | HWY_STATIC_FALLBACKS)
#define HWY_STATIC_FALLBACKS (HWY_EMU128 | HWY_SCALAR)
#else
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#endif

#include <hwy/detect_targets.h>
#include <sys/auxv.h>

namespace stretto::detail {

#if defined(__x86_64__)
// Every CPU with these also has F16C, which the compilers cannot all ask about.
inline bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("bmi2");
}

inline bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw");
}
#elif defined(__aarch64__)
// Older C libraries do not define HWCAP2_BF16.
inline const bool kHasArmBFloat16 = (getauxval(AT_HWCAP2) & 1U << 14) != 0;
#endif

}  // namespace stretto::detail

// NOLINTBEGIN(bugprone-macro-parentheses): `name` follows a namespace.
#if HWY_TARGETS & HWY_AVX3
#define STRETTO_IF_AVX512(name, visit) \
  if (has_avx512()) (visit)("AVX-512", N_AVX3::name)
#else
#define STRETTO_IF_AVX512(name, visit)
#endif
#if HWY_TARGETS & HWY_AVX2
#define STRETTO_IF_AVX2(name, visit) \
  if (has_avx2()) (visit)("AVX2", N_AVX2::name)
#else
#define STRETTO_IF_AVX2(name, visit)
#endif

// Calls `visit(label, name)` with each version of `name` that this CPU can run, the best first.
#define STRETTO_FOR_EACH_TARGET(name, ...)                                               \
  const auto visit_target = __VA_ARGS__;                                                 \
  STRETTO_IF_AVX512(name, visit_target);                                                 \
  STRETTO_IF_AVX2(name, visit_target);                                                   \
  if ((HWY_STATIC_TARGET & (HWY_AVX2 | HWY_AVX3)) == 0)                                  \
  visit_target((HWY_STATIC_TARGET & (HWY_SCALAR | HWY_EMU128)) != 0 ? "scalar" : "NEON", \
               HWY_STATIC_DISPATCH(name))
// NOLINTEND(bugprone-macro-parentheses)
