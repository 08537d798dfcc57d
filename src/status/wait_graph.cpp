#include "status/wait_graph.h"

#include <algorithm>
#include <deque>

#include "base/text.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kMaxWaitsDescribed = 32;

struct WaitEdge {
  NodeId from;
  const BlockedCall* call;
};

Cycle cycle_of(const std::vector<WaitEdge>& edges) {
  Cycle cycle;
  for (const auto& [from, call] : edges) {
    cycle.nodes.push_back(from);
    if (cycle.nodes.size() > kMaxWaitsDescribed) continue;
    cycle.text +=
        cat(cycle.text.empty() ? "" : "; ", "rank ", call->rank, " waits in ", call->text);
    cycle.sites[call->rank] = call->site;
  }
  if (edges.size() > kMaxWaitsDescribed) {
    cycle.text += cat("; and so on, through ", edges.size() - kMaxWaitsDescribed, " more ranks");
  }
  return cycle;
}

}  // namespace

WaitGraph only_stuck(WaitGraph graph) {
  const auto is_stuck = [&](NodeId node) { return graph.contains(node); };
  const auto cannot_finish = [&](const BlockedCall& call) {
    return call.any ? std::ranges::all_of(call.awaited, is_stuck)
                    : std::ranges::any_of(call.awaited, is_stuck);
  };
  const auto could_move = [&](const auto& node) {
    return node.second.empty() || !std::ranges::all_of(node.second, cannot_finish);
  };
  while (std::erase_if(graph, could_move) > 0) {
  }
  return graph;
}

Cycle cycle_through(const WaitGraph& graph, NodeId start) {
  std::map<NodeId, WaitEdge> reached_by;
  for (std::deque<NodeId> queue = {start}; !queue.empty(); queue.pop_front()) {
    const auto node = graph.find(queue.front());
    if (node == graph.end()) continue;
    for (const BlockedCall& call : node->second) {
      for (const NodeId next : call.awaited) {
        const bool is_new = reached_by.try_emplace(next, WaitEdge{node->first, &call}).second;
        if (is_new) queue.push_back(next);
      }
    }
  }
  if (!reached_by.contains(start)) return {};
  std::vector<WaitEdge> edges = {reached_by.at(start)};
  while (edges.back().from != start) edges.push_back(reached_by.at(edges.back().from));
  std::ranges::reverse(edges);
  // Starting at the lowest rank makes the text the same on all ranks.
  const auto rank_of = [](const WaitEdge& edge) { return edge.call->rank; };
  std::ranges::rotate(edges, std::ranges::min_element(edges, {}, rank_of));
  return cycle_of(edges);
}

}  // namespace stretto::detail
