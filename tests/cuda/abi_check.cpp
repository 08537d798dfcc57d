// It compiles only if our declarations of the driver and NCCL fit their own headers.

// Declares each symbol under its own name, and not the newest under the first one's.
#define __CUDA_API_VERSION_INTERNAL  // NOLINT(bugprone-reserved-identifier)
#include <cuda.h>
#include <nccl.h>

#include <type_traits>

#include "cuda/driver.h"
#include "cuda/nccl.h"
#include "cuda/symbols.h"

namespace {

using stretto::detail::cuda::Driver;
using stretto::detail::cuda::Nccl;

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
#define STRETTO_FITS_NCCL(member, symbol) static_assert(fits(Nccl{}.member, symbol))
STRETTO_DRIVER_SYMBOLS(STRETTO_FITS_DRIVER);
STRETTO_NCCL_SYMBOLS(STRETTO_FITS_NCCL);

static_assert(Driver::kNotReady == CUDA_ERROR_NOT_READY &&
              Driver::kCaptureIsImplicit == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT &&
              Driver::kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED &&
              Driver::kNonBlockingStream == CU_STREAM_NON_BLOCKING &&
              Driver::kUntimedEvent == CU_EVENT_DISABLE_TIMING &&
              Driver::kWithPeerAccess == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS &&
              Driver::kPortableAndMapped == (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
static_assert(std::array<int, 16>{Nccl::kInt8, Nccl::kUInt8, Nccl::kInt32, Nccl::kUInt32,
                                  Nccl::kInt64, Nccl::kUInt64, Nccl::kHalf, Nccl::kFloat,
                                  Nccl::kDouble, Nccl::kBFloat, Nccl::kSum, Nccl::kProduct,
                                  Nccl::kMax, Nccl::kMin, Nccl::kAvg, Nccl::kFactorOnHost} ==
              std::array<int, 16>{ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64,
                                  ncclFloat16, ncclFloat32, ncclFloat64, ncclBfloat16, ncclSum,
                                  ncclProd, ncclMax, ncclMin, ncclAvg, ncclScalarHostImmediate});

}  // namespace
