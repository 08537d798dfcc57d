#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "base/numbers.h"
#include "transport/ucx/ucx_library.h"

namespace stretto::detail {

// The largest payload that UCX sends over TCP in one piece, with Stretto's settings.
inline constexpr std::size_t kUcxChunkBytes = 256 * kKiB;

using UcxContext = std::unique_ptr<ucp::Context, void (*)(ucp::Context*)>;

// Initialises UCX with Stretto's settings, except for those that the environment has made. TCP uses
// only `interface`, unless that is empty.
UcxContext make_ucx_context(const UcxLibrary& ucx, const std::string& interface);

// The devices that such a context may use, for messages.
std::string describe_ucx_devices(const std::string& interface);

}  // namespace stretto::detail
