#pragma once

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/net/two_sided.h"

namespace stretto::adapter {

// One device for each direction. Each has its own thread, and its own connection to each peer.
inline constexpr int kGlooDevices = 2;

// `connect` makes a ProcessGroupGloo with that many devices, which nobody else uses.
std::unique_ptr<detail::TwoSided> gloo_engine(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect);

}  // namespace stretto::adapter
