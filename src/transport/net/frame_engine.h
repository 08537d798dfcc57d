#pragma once

#include <memory>

#include "transport/net/engine.h"
#include "transport/net/two_sided.h"

namespace stretto::detail {

// Active messages over a library that has only sends and receives, among `size` ranks.
std::unique_ptr<NetEngine> make_frame_engine(std::unique_ptr<TwoSided> library, int rank, int size);

}  // namespace stretto::detail
