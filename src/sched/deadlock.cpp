#include "sched/deadlock.h"

#include <algorithm>
#include <deque>
#include <span>

#include "sched/runtime.h"

namespace stretto::detail {
namespace {

using Graph = DeadlockDetector::Graph;

std::span<const WaitState::Item> items_of(const WaitState& wait_state) {
  return {wait_state.items.data(), wait_state.item_count};
}

std::span<const std::uint64_t> awaited_by(const WaitState::Item& item) {
  return {item.awaited.data(), item.awaited_count};
}

// Removes every process that could still move, until only stuck ones are left.
Graph only_stuck(Graph graph) {
  const auto is_stuck = [&](std::uint64_t process) { return graph.contains(process); };
  const auto hopeless = [&](const WaitState::Item& item) {
    return item.any != 0 ? std::ranges::all_of(awaited_by(item), is_stuck)
                         : std::ranges::any_of(awaited_by(item), is_stuck);
  };
  while (std::erase_if(graph, [&](const auto& node) {
           return !std::ranges::all_of(items_of(node.second), hopeless);
         }) > 0) {
  }
  return graph;
}

struct Edge {
  std::uint64_t process;
  const WaitState::Item* item;
};

// The shortest way from `start` back to itself; empty if there is none.
std::vector<Edge> cycle_through(const Graph& graph, std::uint64_t start) {
  std::map<std::uint64_t, Edge> reached_by;
  for (std::deque<std::uint64_t> queue = {start}; !queue.empty(); queue.pop_front()) {
    const auto node = graph.find(queue.front());
    if (node == graph.end()) continue;
    for (const WaitState::Item& item : items_of(node->second)) {
      for (const std::uint64_t next : awaited_by(item)) {
        if (reached_by.try_emplace(next, Edge{node->first, &item}).second) queue.push_back(next);
      }
    }
  }
  if (!reached_by.contains(start)) return {};
  std::vector<Edge> cycle = {reached_by.at(start)};
  while (cycle.back().process != start) cycle.push_back(reached_by.at(cycle.back().process));
  std::ranges::reverse(cycle);
  // Every rank tells it the same way.
  std::ranges::rotate(
      cycle, std::ranges::min_element(cycle, {}, [](const Edge& edge) { return edge.item->rank; }));
  return cycle;
}

std::string describe_cycle(const std::vector<Edge>& cycle) {
  std::string text;
  for (const Edge& edge : cycle) {
    text += cat(text.empty() ? "" : "; ", "rank ", edge.item->rank, " waits in ",
                edge.item->call.view());
  }
  return text;
}

}  // namespace

std::string describe(const BlockedOn& blocked_on) {
  std::vector<int> ranks;
  ranks.reserve(blocked_on.awaited.size());
  for (const Awaited& awaited : blocked_on.awaited) ranks.push_back(awaited.rank);
  return cat(blocked_on.call, ", for ", blocked_on.any && ranks.size() > 1 ? "any of " : "",
             rank_list(ranks));
}

void DeadlockDetector::withdraw() {
  if (episode_ == 0) return;
  runtime_.status_page().wait_state.write({});
  runtime_.set_suspected_cycle("");
  runtime_.publishing().store(false);
  episode_ = 0;
  suspects_.clear();
}

bool DeadlockDetector::publish(const std::vector<BlockedOn>& blocked, bool alone) {
  WaitState wait_state = {.poll = ++polls_, .alone = alone ? 1U : 0U};
  for (const BlockedOn& blocked_on : blocked) {
    if (blocked_on.computing) return false;
    if (blocked_on.awaited.empty()) continue;  // It only follows another task.
    // Leaving out some of the ranks that are all needed can only hide a cycle, not invent one.
    const std::size_t count = std::min(blocked_on.awaited.size(), WaitState::kMaxAwaited);
    if (blocked_on.any && count < blocked_on.awaited.size()) return false;
    if (wait_state.item_count == WaitState::kMaxItems) return false;
    WaitState::Item& item = wait_state.items[wait_state.item_count++];
    item = {.any = blocked_on.any ? 1 : 0,
            .rank = blocked_on.rank,
            .awaited_count = count,
            .call = {describe(blocked_on)}};
    for (std::size_t i = 0; i < count; ++i) item.awaited[i] = blocked_on.awaited[i].process;
  }
  if (wait_state.item_count == 0) return false;
  if (episode_ == 0) {
    if (runtime_.publishing().exchange(true)) return false;
    episode_ = random_id();
  }
  wait_state.episode = episode_;
  runtime_.status_page().wait_state.write(wait_state);
  return true;
}

Graph DeadlockDetector::read_graph() const {
  Graph graph;
  for (std::deque<std::uint64_t> queue = {runtime_.id()}; !queue.empty(); queue.pop_front()) {
    if (graph.contains(queue.front())) continue;
    const auto process = runtime_.endpoint().process_table().find(queue.front());
    const auto wait_state = process ? StatusPage::of(*process).wait_state.read() : std::nullopt;
    WaitState& node = graph[queue.front()];
    if (wait_state) node = *wait_state;
    for (const WaitState::Item& item : items_of(node)) {
      std::ranges::copy(awaited_by(item), std::back_inserter(queue));
    }
  }
  std::erase_if(graph, [](const auto& node) { return node.second.episode == 0; });
  return graph;
}

// `suspects_` holds the first reading of the present set of episodes. Its polls are read after the
// whole set has been, so that every later poll follows the start of every episode.
bool DeadlockDetector::confirmed(const Graph& stuck) {
  const auto same_episode = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.episode == b.second.episode;
  };
  if (!std::ranges::equal(stuck, suspects_, same_episode)) {
    suspects_ = only_stuck(read_graph());
    if (!std::ranges::equal(stuck, suspects_, same_episode)) suspects_.clear();
    return false;
  }
  return std::ranges::all_of(stuck, [&](const auto& node) {
    return node.second.poll >= suspects_.at(node.first).poll + 2;
  });
}

std::optional<std::string> DeadlockDetector::poll(const std::vector<BlockedOn>& blocked,
                                                  bool alone) {
  if (!publish(blocked, alone)) {
    withdraw();
    return std::nullopt;
  }
  const Graph stuck = only_stuck(read_graph());
  Graph certain = stuck;
  std::erase_if(certain, [](const auto& node) { return node.second.alone == 0; });
  certain = only_stuck(std::move(certain));

  std::vector<Edge> cycle = cycle_through(certain, runtime_.id());
  const bool fatal = !cycle.empty();
  if (!fatal) cycle = cycle_through(stuck, runtime_.id());
  if (cycle.empty()) runtime_.set_suspected_cycle("");
  if (cycle.empty() || !confirmed(stuck)) return std::nullopt;

  std::string text = describe_cycle(cycle);
  if (!fatal) {
    runtime_.set_suspected_cycle(text);
    if (!std::exchange(printed_, true)) {
      warn(cat("deadlock, unless another thread makes the awaited call: ", text));
    }
    return std::nullopt;
  }
  DeadlockReport deadlock_report = {.cycle = {text}};
  for (std::size_t i = 0; i < std::min(cycle.size(), deadlock_report.members.size()); ++i) {
    deadlock_report.members[i] = {cycle[i].process, certain.at(cycle[i].process).episode};
  }
  runtime_.status_page().deadlock_report.write(deadlock_report);
  for (const Edge& edge : cycle) {
    if (const auto process = runtime_.endpoint().process_table().find(edge.process)) {
      StatusPage::of(*process).named_in_deadlock_report.store(true);
      process->doorbell().ring(kCallers);
    }
  }
  return text;
}

std::optional<std::string> DeadlockDetector::deadlock_report_of_peers() const {
  if (episode_ == 0 || !runtime_.status_page().named_in_deadlock_report.exchange(false))
    return std::nullopt;
  for (const auto& process : runtime_.endpoint().process_table().all()) {
    const auto deadlock_report = StatusPage::of(*process).deadlock_report.read();
    const auto is_this_wait = [&](const DeadlockReport::Member& member) {
      return member.process == runtime_.id() && member.episode == episode_;
    };
    if (deadlock_report && std::ranges::any_of(deadlock_report->members, is_this_wait)) {
      return std::string(deadlock_report->cycle.view());
    }
  }
  return std::nullopt;
}

}  // namespace stretto::detail
