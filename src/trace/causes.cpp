// The search takes the kinds of cause in the order of their certainty. Each cause explains the
// calls that wait for its ranks, and those in turn the calls that wait for theirs. The weaker kinds
// are looked for only among the calls that are still unexplained, because a wrong suspect is worse
// than none.

#include "trace/causes.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/numbers.h"
#include "status/wait_graph.h"

namespace stretto::detail::trace {
namespace {

// In a cycle, a link with this many times as many ranks as the smallest link is taken to have
// issued its calls in the right order, so its ranks are no suspects.
constexpr std::size_t kClearMajority = 3;

// The edges between stuck calls. For each pair of calls, a link has the ranks that the first call
// waits for and that are stuck in the second.
using Links = std::map<std::pair<NodeId, NodeId>, std::vector<RankCall>>;

class CauseFinder {
 public:
  CauseFinder(const Trace& trace, const Faults& faults, const StuckCallGraph& graph)
      : trace_(trace),
        faults_(faults),
        calls_(faults.stuck_calls),
        graph_(graph),
        is_explained_(calls_.size()) {
    for (std::size_t call = 0; call < calls_.size(); ++call) {
      for (const auto* ranks :
           {&calls_[call].absent, &calls_[call].unlisted, &calls_[call].unknown}) {
        for (const int rank : *ranks) calls_awaiting_[rank].push_back(call);
      }
    }
  }

  Causes find() && {
    find_mismatched();
    find_stalled();
    causes_.deaths = deaths_in(trace_, faults_);
    victims_.insert(causes_.deaths.killed_by_launcher.begin(),
                    causes_.deaths.killed_by_launcher.end());
    find_absent();
    explain_by_ended_ranks();
    find_unknown();
    if (trace_.format == Format::kFlightRecorder) find_without_dump();
    if (trace_.format == Format::kLog) find_unlogged_members();
    find_unexplained();
    find_cycles();
    return std::move(causes_);
  }

 private:
  // Adds to `pending` the calls that wait for a rank which is held up from the time `since` on.
  void push_calls_awaiting(int rank, Time since, std::vector<std::size_t>& pending) const {
    const auto found = calls_awaiting_.find(rank);
    if (found == calls_awaiting_.end()) return;
    for (const std::size_t call : found->second) {
      if (!is_explained_[call] && since <= calls_[call].until()) pending.push_back(call);
    }
  }

  // Marks these calls as explained, and then their ranks' later calls and the calls that wait for
  // those ranks.
  void explain_calls(std::vector<std::size_t> pending) {
    while (!pending.empty()) {
      const std::size_t call = pending.back();
      pending.pop_back();
      if (is_explained_[call]) continue;
      is_explained_[call] = true;
      for (const RankCall& participant : calls_[call].waiting) {
        const int rank = participant.rank->rank;
        const auto parts = graph_.parts_of(rank);
        const std::size_t position = graph_.position_of(participant);
        std::size_t& first = first_explained_.try_emplace(rank, parts.size()).first->second;
        if (position >= first) continue;
        for (std::size_t i = position; i < first; ++i) pending.push_back(parts[i].call);
        first = position;
        push_calls_awaiting(rank, participant.entry->issued, pending);
      }
    }
  }

  // Explains the rank's own calls, and all that wait for it.
  void explain_by(int rank) {
    if (!explaining_.insert(rank).second) return;
    std::vector<std::size_t> pending;
    push_calls_awaiting(rank, 0, pending);
    for (const StuckCallGraph::Part& part : graph_.parts_of(rank)) pending.push_back(part.call);
    explain_calls(std::move(pending));
  }

  // Explains all that waits for these ranks, and adds to `list` those that are no suspects yet.
  void accuse(std::vector<Causes::AtCall>& list, const StuckCall& call, std::vector<int> ranks) {
    for (const int rank : ranks) explain_by(rank);
    std::erase_if(ranks, [&](int rank) { return !suspects_.insert(rank).second; });
    if (!ranks.empty()) list.push_back({&call, std::move(ranks)});
  }

  // Where two versions of a call are equally rare, another mismatch may decide between them.
  void find_mismatched() {
    for (const CallMismatch& mismatch : faults_.mismatches) {
      if (mismatch.rarest.size() == 1)
        suspects_.insert(mismatch.rarest[0].begin(), mismatch.rarest[0].end());
    }
    const auto is_suspect = [certain = suspects_](int rank) { return certain.contains(rank); };
    for (const CallMismatch& mismatch : faults_.mismatches) {
      std::vector<int> ranks;
      for (const std::vector<int>& version : mismatch.rarest)
        ranks.insert(ranks.end(), version.begin(), version.end());
      if (std::ranges::any_of(ranks, is_suspect)) std::erase_if(ranks, std::not_fn(is_suspect));
      std::ranges::sort(ranks);
      suspects_.insert(ranks.begin(), ranks.end());
      causes_.mismatched.push_back(std::move(ranks));
      for (const auto& [rank, entry] : mismatch.calls) {
        if (entry->state == State::kFailed || entry->has(Entry::kNoEnd))
          victims_.insert(rank->rank);
      }
    }
    for (std::size_t call = 0; call < calls_.size(); ++call) {
      if (calls_[call].follows_mismatch) explain_calls({call});
    }
  }

  // Whether at least half of the ranks have finished the call, and nothing keeps the rest from
  // finishing it too. If fewer have finished, it is unclear which side is at fault.
  bool should_have_ended(const StuckCall& call) const {
    if (!call.absent.empty() || call.finished.size() < call.waiting.size()) return false;
    const Entry& entry = call.entry();
    if (needs_all_ranks(entry.op()) && !entry.has(Entry::kNoOp)) return true;
    // On the CPU, ranks that differ in their roots are far likelier than a failure.
    if (entry.has(Entry::kNoRoot) && entry.has(Entry::kNoEnd)) return false;
    const auto is_oldest = [&](RankCall each) { return graph_.position_of(each) == 0; };
    return call.unknown.empty() && call.unlisted.empty() &&
           std::ranges::all_of(call.waiting, is_oldest);
  }

  void find_stalled() {
    const auto has_started = [](RankCall each) { return each.entry->state == State::kStarted; };
    for (const StuckCall& call : calls_) {
      if (call.follows_mismatch) continue;
      const bool is_overdue = should_have_ended(call);
      const bool any_started = std::ranges::any_of(call.waiting, has_started);
      std::vector<int> ranks;
      for (const RankCall& participant : call.waiting) {
        const auto& [rank, entry] = participant;
        // A rank that has died in a call is reported as dead. Gloo marks a call's end a moment
        // late, which matters only if the rank is awaited.
        if (!entry->is_open() || rank->exit_state > ExitState::kClean ||
            (entry->has(Entry::kNoEnd) && !calls_awaiting_.contains(rank->rank))) {
          continue;
        }
        const bool should_have_started =
            any_started && entry->state == State::kQueued && graph_.position_of(participant) == 0;
        if (is_overdue || should_have_started) ranks.push_back(rank->rank);
      }
      accuse(causes_.stalled, call, std::move(ranks));
    }
  }

  bool was_merely_late(const StuckCall& call, int rank) const {
    if (victims_.contains(rank)) return true;
    if (call.entry().state != State::kFailed) return false;
    return call.follows_mismatch ||
           (call.entry().has(Entry::kFailedEarly) && !trace_.ranks.at(rank).first_error.empty());
  }

  // Each absent rank is reported with one call. The best is a call that its ranks have really
  // reached, and not one that is queued behind others. Among those a collective is better than a
  // transfer, which may have been posted far ahead.
  void find_absent() {
    std::multimap<std::pair<bool, bool>, const StuckCall*> best_first;
    for (const StuckCall& call : calls_) {
      const auto is_queued = [&](RankCall each) { return graph_.position_of(each) > 0; };
      best_first.insert(
          {{std::ranges::all_of(call.waiting, is_queued), is_transfer(call.entry().op())}, &call});
    }
    for (const auto& [order, call] : best_first) {
      std::vector<int> ranks;
      for (const int rank : call->absent) {
        if (graph_.holding_call(rank, call->until()) == nullptr && !was_merely_late(*call, rank))
          ranks.push_back(rank);
      }
      // A list of unfinished calls without counters looks the same before a call and after it.
      const auto may_have_finished = [&](int number) {
        const RankTrace& rank = trace_.ranks.at(number);
        return rank.only_unfinished && !rank.counters.contains(call->entry().channel);
      };
      const bool is_doubtful =
          ranks.size() > call->waiting.size() && std::ranges::all_of(ranks, may_have_finished);
      accuse(is_doubtful ? causes_.unknown : causes_.absent, *call, std::move(ranks));
    }
  }

  void explain_by_ended_ranks() {
    for (const auto* dead : {&causes_.deaths.raised, &causes_.deaths.killed}) {
      suspects_.insert(dead->begin(), dead->end());
      for (const int rank : *dead) explain_by(rank);
    }
    for (const int rank : victims_) explain_by(rank);
  }

  // Keeps those of the ranks that have no stuck call of their own, and whose dump is not outdated.
  std::vector<int> silent_among(std::vector<int> ranks) const {
    std::erase_if(ranks, [&](int rank) {
      return !graph_.parts_of(rank).empty() || faults_.outdated.contains(rank);
    });
    return ranks;
  }

  // A log may lack many innocent ranks, as a launcher ends them when the first has timed out. So
  // the calls that wait only for silent ranks are taken first.
  void find_unknown() {
    for (const bool takes_all_calls : {false, true}) {
      const std::vector<bool> was_explained = is_explained_;
      for (std::size_t call = 0; call < calls_.size(); ++call) {
        if (was_explained[call]) continue;
        const std::vector<int> silent = silent_among(calls_[call].unknown);
        const bool awaits_only_those =
            graph_.edges_from(call).empty() && silent.size() == calls_[call].unknown.size();
        if (takes_all_calls || awaits_only_those) accuse(causes_.unknown, calls_[call], silent);
      }
    }
  }

  void find_without_dump() {
    for (const int rank : trace_.missing_ranks()) {
      if (suspects_.insert(rank).second) causes_.without_dump.push_back(rank);
    }
  }

  // A log does not list a group's members, so the highest of them may be unknown. But if only a few
  // ranks of the job have logged no timeout, a call whose known members have all arrived must be
  // waiting for those ranks.
  void find_unlogged_members() {
    const std::vector<int> silent = silent_among(iota(trace_.world_size));
    if (silent.size() > graph_.parts().size()) return;
    for (std::size_t call = 0; call < calls_.size(); ++call) {
      if (silent.empty() || is_explained_[call] ||
          !trace_.group_of(calls_[call].entry().channel).guessed)
        continue;
      accuse(causes_.unknown, calls_[call], silent);
      explain_calls({call});
    }
  }

  void find_unexplained() {
    const auto is_held = [](StuckCallGraph::Edge edge) { return edge.held_in != nullptr; };
    const auto is_outdated = [&](int rank) { return faults_.outdated.contains(rank); };
    for (std::size_t call = 0; call < calls_.size(); ++call) {
      if (is_explained_[call] || std::ranges::any_of(graph_.edges_from(call), is_held)) continue;
      const StuckCall& stuck = calls_[call];
      const Entry& entry = stuck.entry();
      const bool is_marked_late = entry.has(Entry::kNoEnd) && !stuck.finished.empty() &&
                                  !calls_awaiting_.contains(stuck.waiting[0].rank->rank);
      const bool may_await_a_suspect =
          is_transfer(entry.op()) && entry.has(Entry::kNoRoot) && !suspects_.empty();
      // The rank's own error says why a call has failed early.
      const bool needs_no_report = entry.has(Entry::kFailedEarly) || is_marked_late ||
                                   may_await_a_suspect ||
                                   std::ranges::any_of(stuck.unknown, is_outdated);
      if (!needs_no_report) causes_.unexplained.push_back(&stuck);
      explain_calls({call});
    }
  }

  // Every call that is left waits for another, so following any of them leads into a cycle. The
  // nodes of this graph are calls, which keeps it small for large groups.
  void find_cycles() {
    WaitGraph waits;
    Links links;
    for (std::size_t call = 0; call < calls_.size(); ++call) {
      if (is_explained_[call]) continue;
      BlockedCall blocked;
      for (const auto& [rank, part] : graph_.edges_from(call)) {
        if (part == nullptr) continue;
        std::vector<RankCall>& link = links[{call, part->call}];
        if (link.empty()) blocked.awaited.push_back(part->call);
        link.push_back(part->own);
      }
      waits[call] = {blocked};
    }
    for (const auto& [first, ignored] : waits) {
      NodeId node = first;
      for (std::set<NodeId> seen; !is_explained_[node] && seen.insert(node).second;)
        node = waits.at(node)[0].awaited[0];
      if (is_explained_[node]) continue;
      const std::vector<NodeId> nodes = cycle_through(waits, node).nodes;
      add_cycle(nodes, links);
      explain_calls({nodes.begin(), nodes.end()});
    }
  }

  // The suspects are the ranks of the links in the minority. If there is no clear majority, they
  // are one rank of each link.
  void add_cycle(const std::vector<NodeId>& nodes, const Links& links) {
    std::vector<std::span<const RankCall>> cycle_links;
    cycle_links.reserve(nodes.size());
    for (std::size_t i = 0; i < nodes.size(); ++i)
      cycle_links.emplace_back(links.at({nodes[(i + nodes.size() - 1) % nodes.size()], nodes[i]}));
    const auto size_of_link = [](std::span<const RankCall> link) { return link.size(); };
    const std::size_t fewest = std::ranges::min(cycle_links, {}, size_of_link).size();
    const auto is_majority = [&](std::span<const RankCall> link) {
      return link.size() >= kClearMajority * fewest;
    };
    Causes::Cycle& cycle = causes_.cycles.emplace_back();
    cycle.has_majority = std::ranges::any_of(cycle_links, is_majority);
    for (const std::span<const RankCall> link : cycle_links) {
      cycle.calls.push_back(link[0]);
      if (is_majority(link)) continue;
      for (const RankCall& each : cycle.has_majority ? link : link.first(1))
        cycle.suspects.push_back(each.rank->rank);
    }
    std::ranges::rotate(cycle.calls, std::ranges::min_element(cycle.calls, {}, [](RankCall each) {
                          return each.rank->rank;
                        }));
    std::ranges::sort(cycle.suspects);
  }

  const Trace& trace_;
  const Faults& faults_;
  const std::vector<StuckCall>& calls_;
  const StuckCallGraph& graph_;
  std::map<int, std::vector<std::size_t>> calls_awaiting_;  // By rank.
  std::vector<bool> is_explained_;                          // By call.
  // By rank, the position among its stuck calls from which on they are explained.
  std::map<int, std::size_t> first_explained_;
  std::set<int> explaining_;  // The ranks for which `explain_by` has run.
  std::set<int> suspects_;
  std::set<int> victims_;  // These have stopped because of another rank's fault.
  Causes causes_;
};

}  // namespace

Causes find_causes(const Trace& trace, const Faults& faults, const StuckCallGraph& graph) {
  return CauseFinder(trace, faults, graph).find();
}

}  // namespace stretto::detail::trace
