#include "trace/wait_summary.h"

#include <algorithm>
#include <deque>
#include <map>
#include <tuple>

#include "base/text.h"

namespace stretto::detail::trace {
namespace {

// The ranks that are further from the cause than this are taken together.
constexpr int kMaxDistance = 12;
// Up to this many suspects, each is drawn in a box of its own.
constexpr std::size_t kMaxSuspectsApart = 4;

class WaitSummariser {
 public:
  WaitSummariser(const Trace& trace, std::span<const StuckCall> calls, const StuckCallGraph& graph,
                 const std::vector<int>& suspects)
      : trace_(trace), calls_(calls), graph_(graph), suspects_(suspects) {}

  WaitSummary summarise() && {
    for (const auto& [rank, parts] : graph_.parts())
      ranks_held_[graph_.holding_call(rank)->call].push_back(rank);
    for (const auto& [call, ranks] : ranks_held_) awaited_[call] = ranks_awaited_by(call);
    find_distances();
    for (const int rank : suspects_) place(rank, 0);
    for (const auto& [call, ranks] : ranks_held_) {
      for (const int rank : ranks) {
        if (!is_suspect(rank))
          place(rank, std::min(distances_.try_emplace(call, 1).first->second, kMaxDistance));
      }
    }
    for (const auto& [call, ranks] : ranks_held_) connect(ranks, awaited_.at(call));
    return std::move(summary_);
  }

 private:
  bool is_suspect(int rank) const { return std::ranges::binary_search(suspects_, rank); }

  std::vector<int> ranks_awaited_by(std::size_t call) const {
    std::vector<int> ranks = calls_[call].unknown;
    for (const StuckCallGraph::Edge edge : graph_.edges_from(call)) ranks.push_back(edge.rank);
    for (const RankCall& participant : calls_[call].waiting) {
      if (is_suspect(participant.rank->rank)) ranks.push_back(participant.rank->rank);
    }
    return ranks;
  }

  // A breadth-first search, backwards from the suspects and from the calls that await nobody.
  void find_distances() {
    std::map<int, std::vector<std::size_t>> calls_awaiting;
    std::deque<std::pair<int, int>> queue;
    for (const int rank : suspects_) queue.emplace_back(rank, 0);
    const auto reach = [&](std::size_t call, int distance) {
      if (!distances_.try_emplace(call, distance).second) return;
      for (const int rank : ranks_held_.at(call)) queue.emplace_back(rank, distance);
    };
    for (const auto& [call, ranks] : awaited_) {
      if (ranks.empty()) reach(call, 0);
      for (const int rank : ranks) calls_awaiting[rank].push_back(call);
    }
    for (; !queue.empty(); queue.pop_front()) {
      const auto [rank, distance] = queue.front();
      for (const std::size_t call : calls_awaiting[rank]) reach(call, distance + 1);
    }
  }

  void place(int rank, int distance) {
    const StuckCallGraph::Part* const part = graph_.holding_call(rank);
    const bool is_far = distance == kMaxDistance;
    std::string call = is_far ? "calls that are further from the cause" : "";
    std::string site;
    if (part != nullptr && !is_far) {
      const Entry& entry = *part->own.entry;
      call = cat(entry.operation(), " in ", quote(trace_.group_of(entry.channel).name));
      site = trace_.sites[entry.site].text.place.view();
    }
    const int apart = is_suspect(rank) && suspects_.size() <= kMaxSuspectsApart ? rank : -1;
    const auto [found, is_new] =
        nodes_.try_emplace({distance, is_suspect(rank), apart, call}, summary_.size());
    if (is_new) summary_.push_back({{}, call, site, is_suspect(rank), distance});
    WaitingRanks& node = summary_[found->second];
    if (node.site != site) node.site.clear();
    node.ranks.push_back(rank);
    node_of_[rank] = found->second;
  }

  // Only the waits that lead towards the cause are drawn, and a suspect's own, which close a cycle.
  void connect(const std::vector<int>& waiting, const std::vector<int>& awaited) {
    const auto nodes_of = [&](const std::vector<int>& ranks) {
      std::set<std::size_t> nodes;
      for (const int rank : ranks) {
        if (const auto found = node_of_.find(rank); found != node_of_.end())
          nodes.insert(found->second);
      }
      return nodes;
    };
    const std::set<std::size_t> targets = nodes_of(awaited);
    const auto is_in_call = [&](std::size_t node) {
      return std::ranges::count(waiting, summary_[node].ranks[0]) > 0;
    };
    for (const std::size_t from : nodes_of(waiting)) {
      for (const std::size_t to : targets) {
        const bool closes_cycle = summary_[from].are_suspects && !is_in_call(to);
        if (to != from && (closes_cycle || summary_[to].distance < summary_[from].distance))
          summary_[from].awaits.insert(to);
      }
    }
  }

  const Trace& trace_;
  std::span<const StuckCall> calls_;
  const StuckCallGraph& graph_;
  const std::vector<int>& suspects_;
  // These three are by call.
  std::map<std::size_t, std::vector<int>> ranks_held_;
  std::map<std::size_t, std::vector<int>> awaited_;
  std::map<std::size_t, int> distances_;
  std::map<std::tuple<int, bool, int, std::string>, std::size_t> nodes_;
  std::map<int, std::size_t> node_of_;  // By rank.
  WaitSummary summary_;
};

}  // namespace

WaitSummary summarise_waits(const Trace& trace, std::span<const StuckCall> calls,
                            const StuckCallGraph& graph, const std::vector<int>& suspects) {
  if (calls.empty()) return {};
  return WaitSummariser(trace, calls, graph, suspects).summarise();
}

}  // namespace stretto::detail::trace
