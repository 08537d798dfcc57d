#include "runtime/deadlock.h"

#include <algorithm>
#include <deque>
#include <span>

#include "runtime/runtime.h"

namespace stretto::detail {
namespace {

using Graph = CycleWatch::Graph;

std::span<const Blockage::Item> items_of(const Blockage& blockage) {
  return {blockage.items.data(), blockage.item_count};
}

std::span<const std::uint64_t> awaited_by(const Blockage::Item& item) {
  return {item.awaited.data(), item.awaited_count};
}

// Removes every process that could still move, until only stuck ones are left.
Graph only_stuck(Graph graph) {
  const auto is_stuck = [&](std::uint64_t process) { return graph.contains(process); };
  const auto hopeless = [&](const Blockage::Item& item) {
    return item.any != 0 ? std::ranges::all_of(awaited_by(item), is_stuck)
                         : std::ranges::any_of(awaited_by(item), is_stuck);
  };
  while (std::erase_if(graph, [&](const auto& node) {
           return !std::ranges::all_of(items_of(node.second), hopeless);
         }) > 0) {
  }
  return graph;
}

struct Link {
  std::uint64_t process;
  const Blockage::Item* item;
};

// The shortest way from `start` back to itself; empty if there is none.
std::vector<Link> cycle_through(const Graph& graph, std::uint64_t start) {
  std::map<std::uint64_t, Link> reached_by;
  for (std::deque<std::uint64_t> queue = {start}; !queue.empty(); queue.pop_front()) {
    const auto node = graph.find(queue.front());
    if (node == graph.end()) continue;
    for (const Blockage::Item& item : items_of(node->second)) {
      for (const std::uint64_t next : awaited_by(item)) {
        if (reached_by.try_emplace(next, Link{node->first, &item}).second) queue.push_back(next);
      }
    }
  }
  if (!reached_by.contains(start)) return {};
  std::vector<Link> cycle = {reached_by.at(start)};
  while (cycle.back().process != start) cycle.push_back(reached_by.at(cycle.back().process));
  std::ranges::reverse(cycle);
  // Every rank tells it the same way.
  std::ranges::rotate(
      cycle, std::ranges::min_element(cycle, {}, [](const Link& link) { return link.item->rank; }));
  return cycle;
}

std::string spell_out(const std::vector<Link>& cycle) {
  std::string text;
  for (const Link& link : cycle) {
    text += cat(text.empty() ? "" : "; ", "rank ", link.item->rank, " waits in ",
                link.item->call.view());
  }
  return text;
}

}  // namespace

std::string describe(const Stall& stall) {
  std::vector<int> ranks;
  ranks.reserve(stall.awaited.size());
  for (const Awaited& awaited : stall.awaited) ranks.push_back(awaited.rank);
  return cat(stall.call, ", for ", stall.any && ranks.size() > 1 ? "any of " : "",
             rank_list(ranks));
}

void CycleWatch::withdraw() {
  if (episode_ == 0) return;
  runtime_.board().blockage.write({});
  runtime_.set_suspected_cycle("");
  runtime_.publishing().store(false);
  episode_ = 0;
  suspects_.clear();
}

bool CycleWatch::publish(const std::vector<Stall>& stalls, bool alone) {
  Blockage blockage = {.beat = ++beats_, .alone = alone ? 1U : 0U};
  for (const Stall& stall : stalls) {
    if (stall.computing) return false;
    if (stall.awaited.empty()) continue;  // It only follows another task.
    // Leaving out some of the ranks that are all needed can only hide a cycle, not invent one.
    const std::size_t count = std::min(stall.awaited.size(), Blockage::kMostAwaited);
    if (stall.any && count < stall.awaited.size()) return false;
    if (blockage.item_count == Blockage::kMostItems) return false;
    Blockage::Item& item = blockage.items[blockage.item_count++];
    item = {.any = stall.any ? 1 : 0,
            .rank = stall.rank,
            .awaited_count = count,
            .call = {describe(stall)}};
    for (std::size_t i = 0; i < count; ++i) item.awaited[i] = stall.awaited[i].process;
  }
  if (blockage.item_count == 0) return false;
  if (episode_ == 0) {
    if (runtime_.publishing().exchange(true)) return false;
    episode_ = random_id();
  }
  blockage.episode = episode_;
  runtime_.board().blockage.write(blockage);
  return true;
}

Graph CycleWatch::read_graph() const {
  Graph graph;
  for (std::deque<std::uint64_t> queue = {runtime_.id()}; !queue.empty(); queue.pop_front()) {
    if (graph.contains(queue.front())) continue;
    const auto process = runtime_.node().directory().find(queue.front());
    const auto blockage = process ? Board::of(*process).blockage.read() : std::nullopt;
    Blockage& node = graph[queue.front()];
    if (blockage) node = *blockage;
    for (const Blockage::Item& item : items_of(node)) {
      std::ranges::copy(awaited_by(item), std::back_inserter(queue));
    }
  }
  std::erase_if(graph, [](const auto& node) { return node.second.episode == 0; });
  return graph;
}

// `suspects_` holds the first reading of the present set of episodes. Its beats are read after the
// whole set has been, so that every later poll follows the start of every episode.
bool CycleWatch::confirmed(const Graph& stuck) {
  const auto same_episode = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.episode == b.second.episode;
  };
  if (!std::ranges::equal(stuck, suspects_, same_episode)) {
    suspects_ = only_stuck(read_graph());
    if (!std::ranges::equal(stuck, suspects_, same_episode)) suspects_.clear();
    return false;
  }
  return std::ranges::all_of(stuck, [&](const auto& node) {
    return node.second.beat >= suspects_.at(node.first).beat + 2;
  });
}

std::optional<std::string> CycleWatch::beat(const std::vector<Stall>& stalls, bool alone) {
  if (!publish(stalls, alone)) {
    withdraw();
    return std::nullopt;
  }
  const Graph stuck = only_stuck(read_graph());
  Graph certain = stuck;
  std::erase_if(certain, [](const auto& node) { return node.second.alone == 0; });
  certain = only_stuck(std::move(certain));

  std::vector<Link> cycle = cycle_through(certain, runtime_.id());
  const bool fatal = !cycle.empty();
  if (!fatal) cycle = cycle_through(stuck, runtime_.id());
  if (cycle.empty()) runtime_.set_suspected_cycle("");
  if (cycle.empty() || !confirmed(stuck)) return std::nullopt;

  std::string text = spell_out(cycle);
  if (!fatal) {
    runtime_.set_suspected_cycle(text);
    if (!std::exchange(printed_, true)) {
      warn(cat("deadlock, unless another thread makes the awaited call: ", text));
    }
    return std::nullopt;
  }
  Verdict verdict = {.cycle = {text}};
  for (std::size_t i = 0; i < std::min(cycle.size(), verdict.members.size()); ++i) {
    verdict.members[i] = {cycle[i].process, certain.at(cycle[i].process).episode};
  }
  runtime_.board().verdict.write(verdict);
  for (const Link& link : cycle) {
    if (const auto process = runtime_.node().directory().find(link.process)) {
      Board::of(*process).named_in_verdict.store(true);
      process->doorbell().ring(kCallers);
    }
  }
  return text;
}

std::optional<std::string> CycleWatch::verdict_of_peers() const {
  if (episode_ == 0 || !runtime_.board().named_in_verdict.exchange(false)) return std::nullopt;
  for (const auto& process : runtime_.node().directory().all()) {
    const auto verdict = Board::of(*process).verdict.read();
    const auto is_this_wait = [&](const Verdict::Member& member) {
      return member.process == runtime_.id() && member.episode == episode_;
    };
    if (verdict && std::ranges::any_of(verdict->members, is_this_wait)) {
      return std::string(verdict->cycle.view());
    }
  }
  return std::nullopt;
}

}  // namespace stretto::detail
