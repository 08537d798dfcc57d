#pragma once

#include <span>

#include "transport/shm/shm_transport.h"
#include "transport/tuning.h"

namespace stretto::detail {

// Sets the thresholds that the topology does not tell: from which sizes zero-copy and cross-memory
// attach are faster than staging, and whether the kernel allows the latter. All ranks of a group on
// one host call it at the end of the set-up. They take what the first of them has measured in an
// earlier group. If none has, they time up to 48 all-to-alls, on buffers of up to 24 MiB for each
// rank, which are then freed.
void find_crossovers(ShmTransport& transport, std::span<const RankResources> ranks);

}  // namespace stretto::detail
