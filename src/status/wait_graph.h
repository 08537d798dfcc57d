#pragma once

// Who waits for whom, and the search for cycles in that.

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "call/site_wording.h"

namespace stretto::detail {

// A node of the graph: the id of a process's arena, or in the watcher a global rank.
using NodeId = std::uint64_t;

// A call that cannot go on until other ranks do something.
struct BlockedCall {
  static auto fields(auto& self) {
    return std::tie(self.rank, self.any, self.awaited, self.awaited_ranks, self.text, self.site);
  }

  int rank = 0;      // The global rank that made it.
  bool any = false;  // One of the awaited ranks is enough.
  std::vector<NodeId> awaited = {};
  std::vector<int> awaited_ranks = {};  // The same, as global ranks.
  std::string text = {};                // `group "dp", call 3: barrier(), for ranks 1-2`
  SiteText site = {};
};

// The calls that keep each node from going on. A node that is not in it can go on.
using WaitGraph = std::map<NodeId, std::vector<BlockedCall>>;

// A node is stuck if none of its calls can finish without a stuck node. This removes the others.
WaitGraph only_stuck(WaitGraph graph);

struct Cycle {
  static auto fields(auto& self) { return std::tie(self.nodes, self.text, self.sites); }
  bool empty() const { return nodes.empty(); }

  std::vector<NodeId> nodes = {};
  std::string text = {};  // `rank 0 waits in group "a", ...; rank 1 waits in group "b", ...`
  SitesByRank sites = {};
};

// The shortest way from `start` back to itself. It is empty if there is none.
Cycle cycle_through(const WaitGraph& graph, NodeId start);

}  // namespace stretto::detail
