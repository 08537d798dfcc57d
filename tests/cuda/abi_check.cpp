// It compiles only if our declarations of the driver fit its own header.

// Declares each symbol under its own name, and not the newest under the first one's.
#define __CUDA_API_VERSION_INTERNAL  // NOLINT(bugprone-reserved-identifier)
#include <cuda.h>

#include <type_traits>

#include "cuda/driver.h"

namespace {

using stretto::detail::cuda::Driver;

// They are passed in the same way.
template <class A, class B>
constexpr bool kAlike =
    sizeof(A) == sizeof(B) &&
    std::is_class_v<A> == std::is_class_v<B>;  // NOLINT(bugprone-sizeof-expression)

template <class Ours, class... OurArguments, class Theirs, class... TheirArguments>
constexpr bool fits(Ours (* /*ours*/)(OurArguments...), Theirs (* /*theirs*/)(TheirArguments...)) {
  return kAlike<Ours, Theirs> && (kAlike<OurArguments, TheirArguments> && ...);
}

#define STRETTO_FITS_DRIVER(member, symbol) static_assert(fits(Driver{}.member, symbol))
STRETTO_DRIVER_SYMBOLS(STRETTO_FITS_DRIVER);

static_assert(Driver::kHasNativeAtomics == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED &&
              Driver::kCaptureIsImplicit == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT &&
              Driver::kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED &&
              Driver::kNonBlockingStream == CU_STREAM_NON_BLOCKING &&
              Driver::kWithPeerAccess == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS &&
              Driver::kPortableAndMapped == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));

}  // namespace
