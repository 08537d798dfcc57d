#pragma once

// Evaluates the candidates of the search for the `auto` schedule.

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <vector>

#include "pipeline/patterns.h"
#include "pipeline/search.h"
#include "pipeline/simulate.h"

namespace stretto::detail::pipeline {

inline constexpr double kNever = std::numeric_limits<double>::infinity();

// Each stage takes the microbatches in order, so the kinds alone describe a row.
using KindRows = std::vector<std::vector<Kind>>;

// The parameters from which one rank chooses its next action.
struct Heuristic {
  int warm_up = 1;  // The number of forwards before the first I.
  // A rank's lead is the number of its forwards whose I has not run yet. This is its limit.
  int max_lead = 1;
  // Once the rank has idled this long, it also runs a W in gaps too short for one.
  double idle = 0;
};
using Heuristics = std::vector<Heuristic>;

// Simulates candidates with one stage on each rank. It builds no Schedule, because checking one
// would take twenty times as long.
class GreedyScheduler {
 public:
  GreedyScheduler(ScheduleSize size, const Costs& costs, double memory, bool step_barrier)
      : ranks_(size.ranks),
        microbatches_(size.microbatches),
        costs_(costs),
        memory_(memory + kMemorySlack),
        step_barrier_(step_barrier),
        states_(ranks_),
        ends_(2 * static_cast<std::size_t>(ranks_) * microbatches_) {}

  // Scores fixed rows. Lower is better, and kNever means a deadlock or too much memory.
  double score(const KindRows& rows) {
    return evaluate([&](int rank) {
      const RankState& state = states_[rank];
      const Kind kind = rows[rank][state.done[0] + state.done[1] + state.done[2]];
      const double ready = arrival(rank, kind);
      if (ready == kNever) return false;
      if (kind == Kind::kForward && !has_memory_for_forward(state)) return false;
      execute(rank, kind, ready);
      return true;
    });
  }

  // Scores the rows that the heuristics produce, and appends those rows to `rows` if it is given.
  double score(const Heuristics& heuristics, KindRows* rows = nullptr) {
    return evaluate([&](int rank) {
      const RankState& state = states_[rank];
      const Heuristic& heuristic = heuristics[rank];
      const auto [forwards, inputs, weights] = state.done;
      // After the warm-up the lead grows by one with each I.
      const int lead = std::min(heuristic.max_lead, heuristic.warm_up + inputs);
      Kind kind =
          forwards < microbatches_ && forwards - inputs < lead ? Kind::kForward : Kind::kInput;
      double ready = arrival(rank, kind);
      if (ready == kNever && inputs < microbatches_) return false;
      const double gap = ready - state.clock;
      const bool out_of_memory = kind == Kind::kForward && !has_memory_for_forward(state);
      const bool weight_fits_gap = gap >= costs_.of(rank).weight;
      const bool idled_enough = gap > 0 && state.idle + gap > heuristic.idle;
      if (weights < inputs && (out_of_memory || weight_fits_gap || idled_enough)) {
        kind = Kind::kWeight;
        ready = 0;
      }
      if (rows != nullptr) (*rows)[rank].push_back(kind);
      execute(rank, kind, ready);
      return true;
    });
  }

 private:
  struct RankState {
    std::array<int, 3> done{};  // How many F, I and W the rank has run.
    double start = 0;
    double clock = 0;
    double idle = 0;
  };

  // `step(rank)` runs the rank's next action, or returns false if the rank is blocked.
  template <class Step>
  double evaluate(Step step) {
    std::ranges::fill(states_, RankState{});
    ready_.assign(1, 0);
    while (!ready_.empty()) {
      const int rank = ready_.back();
      ready_.pop_back();
      const auto before = states_[rank].done;
      while (states_[rank].done[2] < microbatches_) {
        if (!step(rank)) break;
      }
      // A new I may unblock the rank before this one, and a new F the rank after it.
      if (states_[rank].done[1] > before[1] && rank > 0) ready_.push_back(rank - 1);
      if (states_[rank].done[0] > before[0] && rank + 1 < ranks_) ready_.push_back(rank + 1);
    }
    double longest = 0;
    double makespan = 0;
    double total = 0;
    for (const RankState& state : states_) {
      if (state.done[2] < microbatches_) return kNever;
      longest = std::max(longest, state.clock - state.start);
      makespan = std::max(makespan, state.clock);
      total += state.clock;
    }
    // The small second term breaks ties, which guides the search where the first term is flat.
    return (step_barrier_ ? makespan : longest) + 1e-6 * (makespan + total / ranks_);
  }

  bool has_memory_for_forward(const RankState& state) const {
    const auto [forwards, inputs, weights] = state.done;
    return forwards + 1 - inputs + costs_.weight_memory * (inputs - weights) <= memory_;
  }

  double& end_of(int rank, int kind, int microbatch) {
    return ends_[(2 * static_cast<std::size_t>(rank) + kind) * microbatches_ + microbatch];
  }

  // When the input of this rank's next action of a kind arrives; kNever if that is not yet known.
  double arrival(int rank, Kind kind) {
    const auto& done = states_[rank].done;
    const int k = static_cast<int>(kind);
    // An I needs its own F first, and a W its own I.
    if (k > 0 && done[k] == done[k - 1]) return kNever;
    const int sender = kind == Kind::kForward ? rank - 1 : rank + 1;
    if (kind == Kind::kWeight || sender < 0 || sender == ranks_) return 0;
    if (states_[sender].done[k] <= done[k]) return kNever;
    return end_of(sender, k, done[k]) + costs_.of(std::min(rank, sender)).transfer;
  }

  void execute(int rank, Kind kind, double ready) {
    RankState& state = states_[rank];
    const StageCost& cost = costs_.of(rank);
    const int k = static_cast<int>(kind);
    if (state.done[0] == 0) state.start = state.clock = ready;
    state.idle += std::max(ready - state.clock, 0.0);
    state.clock =
        std::max(state.clock, ready) + std::array{cost.forward, cost.input, cost.weight}[k];
    if (kind != Kind::kWeight) end_of(rank, k, state.done[k]) = state.clock;
    ++state.done[k];
  }

  int ranks_;
  int microbatches_;
  const Costs& costs_;
  double memory_;
  bool step_barrier_;
  std::vector<RankState> states_;
  std::vector<double> ends_;  // The time at which each F and each I ended.
  std::vector<int> ready_;
};

}  // namespace stretto::detail::pipeline
