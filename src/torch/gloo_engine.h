#pragma once

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "transport/net/two_sided.h"

namespace stretto::adapter {

// `connect` makes a ProcessGroupGloo that nobody else uses.
std::unique_ptr<detail::TwoSided> gloo_engine(
    const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect);

}  // namespace stretto::adapter
