#include "trace/stuck_call_graph.h"

#include <algorithm>
#include <unordered_map>

namespace stretto::detail::trace {
namespace {

bool are_of_one_batch(const Entry& a, const Entry& b) {
  return a.channel == b.channel && a.number == b.number && is_transfer(a.op()) &&
         is_transfer(b.op()) && b.part > 0;
}

// The watcher's record shows a call as started when another backend has only accepted it.
bool may_be_queued(const Entry& entry) {
  return entry.state == State::kQueued || (entry.signature.flags & Signature::kWatched) != 0;
}

}  // namespace

StuckCallGraph::StuckCallGraph(const Trace& trace, std::span<const StuckCall> calls)
    : calls_(calls) {
  std::unordered_map<const Entry*, std::size_t> call_of;
  for (std::size_t call = 0; call < calls.size(); ++call) {
    for (const auto& [rank, entry] : calls[call].waiting) {
      call_of[entry] = call;
      parts_.try_emplace(rank->rank);
    }
  }
  for (auto& [number, parts] : parts_) {
    const RankTrace& rank = trace.ranks.at(number);
    for (const Entry& entry : rank.calls) {
      if (entry.state == State::kDone && !entry.has(Entry::kNoEnd)) continue;
      const auto call = call_of.find(&entry);
      if (call == call_of.end()) continue;
      const bool continues_batch =
          !parts.empty() && are_of_one_batch(*parts.back().own.entry, entry);
      parts.push_back(
          {call->second, {&rank, &entry}, continues_batch ? parts.back().position : parts.size()});
      positions_[&entry] = parts.back().position;
    }
  }
}

std::span<const StuckCallGraph::Part> StuckCallGraph::parts_of(int rank) const {
  const auto found = parts_.find(rank);
  if (found == parts_.end()) return {};
  return found->second;
}

const StuckCallGraph::Part* StuckCallGraph::holding_call(int rank, Time before) const {
  const Part* oldest = nullptr;
  for (const Part& part : parts_of(rank)) {
    if (part.own.entry->issued > before) break;
    if (part.own.entry->waited != 0) return &part;
    if (oldest == nullptr) oldest = &part;
    if (!part.own.rank->tells_waits) break;
  }
  return oldest;
}

std::vector<StuckCallGraph::Edge> StuckCallGraph::edges_from(std::size_t call) const {
  const StuckCall& stuck = calls_[call];
  std::vector<Edge> edges;
  edges.reserve(stuck.absent.size());
  for (const int rank : stuck.absent) edges.push_back({rank, holding_call(rank, stuck.until())});
  for (const int rank : stuck.unlisted) {
    if (const Part* part = holding_call(rank, stuck.until())) edges.push_back({rank, part});
  }
  for (const RankCall& participant : stuck.waiting) {
    if (may_be_queued(*participant.entry) && position_of(participant) > 0)
      edges.push_back({participant.rank->rank, &parts_of(participant.rank->rank).front()});
  }
  return edges;
}

}  // namespace stretto::detail::trace
