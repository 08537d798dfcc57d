#pragma once

#include <cstdint>
#include <string>

#include "base/settings.h"

namespace stretto::detail {

struct HostIdentity {
  // Equal for processes that can reach each other's abstract sockets: one kernel, and one network
  // namespace. Names and addresses play no part. Machines that were cloned from one snapshot have
  // equal keys too, so the bootstrap also tries those sockets.
  std::uint64_t key = 0;
  std::string name;
};

HostIdentity identify_host(const Settings& settings, int global_rank);

}  // namespace stretto::detail
