#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <string>

#include "bootstrap/group_spec.h"

namespace stretto::adapter {

// For GroupSpec::own_network_address. The caller must not hold the GIL.
std::string own_network_address(const c10::intrusive_ptr<c10d::Store>& store,
                                const std::string& peer);

// Connects the ranks of a group through a ProcessGroupGloo of its own. Only Python can make one, so
// the steps are those of stretto._hosts.Connector. The caller must not hold the GIL.
detail::Connect connect_through_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                     int size, std::chrono::milliseconds timeout);

}  // namespace stretto::adapter
