#pragma once

#include <memory>
#include <vector>

#include "bootstrap/group_spec.h"
#include "group/group_state.h"
#include "stretto/store.h"
#include "transport/net/net_transport.h"
#include "transport/shm/shm_transport.h"

namespace stretto::detail {

// What a group consists of once it has been set up. Each member uses those before it.
struct GroupParts {
  GroupSpec spec;
  std::unique_ptr<GroupState> state;
  std::unique_ptr<ShmPeers> shm_peers;
  std::unique_ptr<ShmTransport> shm;
  std::unique_ptr<NetTransport> net;  // Null if all ranks are on one host.
  bool all_ranks_take_cuda = false;
};

// The three ways to set a group up differ only in where the ranks' addresses come from. Each
// exchanges the addresses once, derives the topology from them, connects the hosts if there are
// several, pairs the ranks of each host, and has all ranks agree on the group's id and settings.
// They block until that is done, and a failure at any step is raised on all ranks.

// `related` are live groups through which some of the ranks have met already, so that their deaths
// are noticed from the start. Without `connect`, the ranks must share a host or have UCX.
GroupParts bootstrap_through_store(GroupSpec spec, Store& store, const Connect& connect,
                                   const std::vector<const GroupParts*>& related);

// For ranks that another library connects already, as MPI does.
GroupParts bootstrap_through_all_gather(GroupSpec spec, const AllGather& all_gather,
                                        const Connect& connect);

// The group of these ranks of `parent`, in this order. Only they call it. `limit` bounds the
// whole set-up, whatever the group's timeout is.
GroupParts bootstrap_subgroup(const GroupParts& parent, const std::vector<int>& ranks,
                              GroupOptions options, bool takes_cuda, Duration limit = kForever);

}  // namespace stretto::detail
