#include "status/deadlock.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "base/system.h"
#include "base/text.h"

namespace stretto::detail {
namespace {

using Graph = DeadlockDetector::Graph;

// Removes every process that could still move, until only stuck ones are left.
Graph only_stuck(Graph graph) {
  const auto is_stuck = [&](std::uint64_t process) { return graph.contains(process); };
  const auto cannot_finish = [&](const BlockedCall& call) {
    return call.any ? std::ranges::all_of(call.awaited, is_stuck)
                    : std::ranges::any_of(call.awaited, is_stuck);
  };
  const auto could_move = [&](const auto& node) {
    return !std::ranges::all_of(node.second.calls, cannot_finish);
  };
  while (std::erase_if(graph, could_move) > 0) {
  }
  return graph;
}

struct WaitEdge {
  std::uint64_t process;
  const BlockedCall* call;
};

// The shortest way from `start` back to itself; empty if there is none.
std::vector<WaitEdge> cycle_through(const Graph& graph, std::uint64_t start) {
  std::map<std::uint64_t, WaitEdge> reached_by;
  for (std::deque<std::uint64_t> queue = {start}; !queue.empty(); queue.pop_front()) {
    const auto node = graph.find(queue.front());
    if (node == graph.end()) continue;
    for (const BlockedCall& call : node->second.calls) {
      for (const std::uint64_t next : call.awaited) {
        const bool is_new = reached_by.try_emplace(next, WaitEdge{node->first, &call}).second;
        if (is_new) queue.push_back(next);
      }
    }
  }
  if (!reached_by.contains(start)) return {};
  std::vector<WaitEdge> cycle = {reached_by.at(start)};
  while (cycle.back().process != start) cycle.push_back(reached_by.at(cycle.back().process));
  std::ranges::reverse(cycle);
  // Starting at the lowest rank makes the text the same on all ranks.
  const auto rank_of = [](const WaitEdge& edge) { return edge.call->rank; };
  std::ranges::rotate(cycle, std::ranges::min_element(cycle, {}, rank_of));
  return cycle;
}

std::string describe_cycle(const std::vector<WaitEdge>& cycle) {
  std::string text;
  for (const WaitEdge& edge : cycle) {
    text += cat(text.empty() ? "" : "; ", "rank ", edge.call->rank, " waits in ", edge.call->text);
  }
  return text;
}

}  // namespace

void DeadlockDetector::withdraw() {
  if (episode_ == 0) return;
  status_.withdraw_wait();
  episode_ = 0;
  suspects_.clear();
}

bool DeadlockDetector::publish(const std::vector<BlockedCall>& calls, bool alone) {
  if (calls.empty()) return false;
  if (episode_ == 0) {
    if (!status_.try_claim_wait()) return false;
    episode_ = random_id();
  }
  status_.publish_wait({episode_, ++polls_, alone ? 1U : 0U, {}}, encode(calls));
  return true;
}

Graph DeadlockDetector::read_graph() const {
  Graph graph;
  std::set<std::uint64_t> seen = {own_id()};
  for (std::deque<std::uint64_t> queue = {own_id()}; !queue.empty(); queue.pop_front()) {
    const auto process = status_.endpoint().process_table().find(queue.front());
    const auto blocked = process ? read_blocked_calls(*process) : std::nullopt;
    if (!blocked) continue;
    graph[queue.front()] = *blocked;
    for (const BlockedCall& call : blocked->calls) {
      for (const std::uint64_t next : call.awaited) {
        if (seen.insert(next).second) queue.push_back(next);
      }
    }
  }
  return graph;
}

// `suspects_` holds the first reading of the present set of episodes. Its counts of polls are read
// after the whole set has been, so that every later poll follows the start of every episode.
bool DeadlockDetector::confirmed(const Graph& stuck) {
  const auto same_episode = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.state.episode == b.second.state.episode;
  };
  if (!std::ranges::equal(stuck, suspects_, same_episode)) {
    suspects_ = only_stuck(read_graph());
    if (!std::ranges::equal(stuck, suspects_, same_episode)) suspects_.clear();
    return false;
  }
  return std::ranges::all_of(stuck, [&](const auto& node) {
    return node.second.state.polls >= suspects_.at(node.first).state.polls + 2;
  });
}

std::optional<std::string> DeadlockDetector::poll(const std::vector<BlockedCall>& calls,
                                                  bool alone) {
  if (!publish(calls, alone)) {
    withdraw();
    return std::nullopt;
  }
  const Graph stuck = only_stuck(read_graph());
  Graph certain = stuck;
  std::erase_if(certain, [](const auto& node) { return node.second.state.alone == 0; });
  certain = only_stuck(std::move(certain));

  std::vector<WaitEdge> cycle = cycle_through(certain, own_id());
  const bool fatal = !cycle.empty();
  if (!fatal) cycle = cycle_through(stuck, own_id());
  if (cycle.empty()) status_.set_suspected_cycle("");
  if (cycle.empty() || !confirmed(stuck)) return std::nullopt;

  std::string text = describe_cycle(cycle);
  if (!fatal) {
    status_.set_suspected_cycle(text);
    if (!std::exchange(printed_, true)) {
      warn(cat("deadlock, unless another thread makes the awaited call: ", text));
    }
    return std::nullopt;
  }
  DeadlockReport report = {.cycle = {text}};
  for (std::size_t i = 0; i < std::min(cycle.size(), report.members.size()); ++i) {
    report.members[i] = {cycle[i].process, certain.at(cycle[i].process).state.episode};
  }
  status_.page().deadlock_report.write(report);
  for (const WaitEdge& edge : cycle) {
    if (const auto process = status_.endpoint().process_table().find(edge.process)) {
      StatusPage::of(*process).named_in_deadlock_report.store(true);
      process->doorbell().ring(kCallers);
    }
  }
  return text;
}

std::optional<std::string> DeadlockDetector::cycle_found_by_peer() const {
  if (episode_ == 0 || !status_.page().named_in_deadlock_report.exchange(false)) {
    return std::nullopt;
  }
  const auto is_this_wait = [&](const DeadlockReport::Member& member) {
    return member.process == own_id() && member.episode == episode_;
  };
  for (const auto& process : status_.endpoint().process_table().all()) {
    const auto report = StatusPage::of(*process).deadlock_report.read();
    if (report && std::ranges::any_of(report->members, is_this_wait)) {
      return std::string(report->cycle.view());
    }
  }
  return std::nullopt;
}

}  // namespace stretto::detail
