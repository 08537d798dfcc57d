#pragma once

#include <memory>
#include <string>

#include "base/settings.h"
#include "bootstrap/group_spec.h"
#include "group/group_state.h"
#include "sched/runtime.h"
#include "transport/net/network.h"

namespace stretto::detail {

// The means with which a rank can reach the other hosts.
struct HostConnection {
  const GroupSpec& spec;
  const Settings& settings;
  std::string interface;  // Its name or its numeric address, or empty if that is not known.
  const Connect& connect;
  std::string key;  // For `connect`.
  AllGather all_gather;
};

// Has all ranks agree on an engine, and starts a network on it. That is UCX if all ranks have it
// and reach their neighbours through it, and else the library that `connect` gives.
//
// The network is stored in `network` before it starts. If this throws, its connections thus stay
// open until the cause has reached the peers.
void connect_hosts(GroupState& group, Runtime& runtime, const HostConnection& means,
                   std::shared_ptr<Network>& network);

}  // namespace stretto::detail
