#pragma once

#include <functional>

#include "trace/trace.h"

namespace stretto::detail::trace {

// A stretch of a rank's time that is charged to one call. It is exposed if the program waited or,
// on a GPU, if no kernel computed. Otherwise it is hidden.
struct Stretch {
  const Entry* call;
  Interval time;
  bool is_exposed;
};

// Divides the time during which any call of the rank ran, in order. Where calls overlap, the oldest
// that is waited for is charged, or else the oldest. So every moment counts once, and sums over
// operations, groups and ranks agree. It visits nothing unless the rank `tells_waits`.
void for_each_stretch(const RankTrace& rank, const std::function<void(const Stretch&)>& visit);

}  // namespace stretto::detail::trace
