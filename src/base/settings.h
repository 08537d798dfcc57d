#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "stretto/export.h"

namespace stretto::detail {

enum class NetworkChoice : std::uint8_t { kAny, kUcx, kGloo };

// What the environment asks for. It is read whenever a group is made.
struct Settings {
  std::optional<Duration> timeout;              // STRETTO_TIMEOUT
  bool loose_dtypes = false;                    // STRETTO_LOOSE_DTYPES
  std::string trace = {};                       // STRETTO_TRACE
  std::size_t trace_bytes = 0;                  // STRETTO_TRACE_MIB
  std::vector<std::string> pretend_hosts = {};  // STRETTO_PRETEND_HOSTS
  bool cuda_kernels = false;                    // STRETTO_CUDA_KERNELS
  NetworkChoice network = NetworkChoice::kAny;  // STRETTO_NETWORK
  bool cross_memory = true;                     // STRETTO_CMA

  STRETTO_API static Settings read();
};

}  // namespace stretto::detail
