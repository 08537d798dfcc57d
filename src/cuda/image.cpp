#include "cuda/device.h"

#ifdef STRETTO_KERNEL_IMAGE
#define STRETTO_IMAGE_BYTES ".incbin \"" STRETTO_KERNEL_IMAGE "\"\n"
#else
#define STRETTO_IMAGE_BYTES
#endif

asm(".pushsection .rodata\n.balign 64\nstretto_image_begin:\n" STRETTO_IMAGE_BYTES
    "stretto_image_end:\n.popsection\n");

extern "C" {
// NOLINTBEGIN(modernize-avoid-c-arrays)
[[gnu::visibility("hidden")]] extern const std::byte stretto_image_begin[];
[[gnu::visibility("hidden")]] extern const std::byte stretto_image_end[];
// NOLINTEND(modernize-avoid-c-arrays)
}

std::span<const std::byte> stretto::detail::cuda::kernel_image() {
  return {&stretto_image_begin[0], &stretto_image_end[0]};
}
