#include "pipeline/v_scheduler.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "pipeline/search.h"

namespace stretto::detail::pipeline {
namespace {

constexpr double kPeriod = 6;
constexpr double kUnknown = std::numeric_limits<double>::infinity();
// How far ahead in its order a rank looks. It bounds the time for very deep pipelines.
constexpr std::size_t kLookAhead = 128;

constexpr bool is_forward_leg(int leg) { return leg < 2; }
constexpr bool goes_down(int leg) { return leg % 2 == 0; }

// Schedules the block as if a microbatch kept all its activations until its W. The rows then fit
// into `memory` whatever share it really keeps.
std::vector<Row> at_unit_costs(ScheduleSize size, const BuildingBlock& block, int memory) {
  Costs costs;
  costs.weight_memory = 1;
  auto result = VScheduler(size, costs, memory).run(block);
  if (!result) throw std::logic_error("a building block does not fit its own memory");
  return std::move(result->rows);
}

}  // namespace

VScheduler::VScheduler(ScheduleSize size, const Costs& costs, double memory)
    : size_(size), costs_(costs), memory_(memory + kMemorySlack) {}

int VScheduler::stage_of(int rank, int leg) const {
  return leg == 0 || leg == kLegs - 1 ? rank : 2 * size_.ranks - 1 - rank;
}

double& VScheduler::end_of(int rank, int leg, int microbatch) {
  return ends_[(static_cast<std::size_t>(rank) * kLegs + leg) * size_.microbatches + microbatch];
}

bool VScheduler::make_orders(const BuildingBlock& block) {
  const int last = size_.ranks - 1;
  for (int rank = 0; rank <= last; ++rank) {
    std::array<double, kLegs> times{};
    double leg_start = 0;
    for (int leg = 0; leg < kLegs; ++leg) {
      const double hop = goes_down(leg) ? block.down : block.up;
      times.at(leg) = leg_start + hop * (goes_down(leg) ? rank : last - rank);
      if (leg + 1 < kLegs) leg_start += hop * last + block.turns.at(leg);
    }
    std::array<int, kLegs> counts{};
    const auto next_time = [&](int leg) {
      return counts.at(leg) < size_.microbatches ? times.at(leg) + kPeriod * counts.at(leg)
                                                 : kUnknown;
    };
    int held = 0;
    while (counts.back() < size_.microbatches) {
      // At equal times an I goes first, since it frees memory.
      const int leg = std::ranges::min({3, 2, 1, 0}, {}, next_time);
      ranks_[rank].order.push_back({leg, counts.at(leg)++});
      held += is_forward_leg(leg) ? 1 : -1;
      if (held > memory_) return false;
    }
  }
  return true;
}

double VScheduler::arrival(int rank, Pass pass) {
  const int sender = rank + (goes_down(pass.leg) ? -1 : 1);
  if (sender < 0 || sender == size_.ranks) {
    return pass.leg == 0 ? 0 : end_of(rank, pass.leg - 1, pass.microbatch);
  }
  const int stage = std::min(stage_of(rank, pass.leg), stage_of(sender, pass.leg));
  return end_of(sender, pass.leg, pass.microbatch) + costs_.of(stage).transfer;
}

bool VScheduler::fits_forward(const Rank& state) const {
  const int held = state.held();
  return held + 1 + costs_.weight_memory * static_cast<double>(state.weights.size()) <= memory_;
}

std::optional<VScheduler::Pass> VScheduler::later_pass(int rank, double now) {
  const Rank& state = ranks_[rank];
  int held = state.held();
  bool has_room = fits_forward(state);
  const std::size_t end = std::min(state.order.size(), state.next + kLookAhead);
  int legs_seen = 0;
  for (std::size_t index = state.next; index < end && legs_seen < kLegs; ++index) {
    const Pass pass = state.order[index];
    if (pass.microbatch < state.done.at(pass.leg)) continue;
    if (pass.microbatch == state.done.at(pass.leg)) {
      ++legs_seen;
      if (arrival(rank, pass) <= now && (has_room || !is_forward_leg(pass.leg))) return pass;
    }
    held += is_forward_leg(pass.leg) ? 1 : -1;
    has_room &= held + 1 <= memory_;
  }
  return std::nullopt;
}

void VScheduler::choose(int rank, double now, double least_gap) {
  Rank& state = ranks_[rank];
  const auto has_run = [&](Pass pass) { return pass.microbatch < state.done.at(pass.leg); };
  while (state.next < state.order.size() && has_run(state.order[state.next])) ++state.next;
  double gap = kUnknown;
  if (state.next < state.order.size()) {
    const Pass pass = state.order[state.next];
    const bool fits = !is_forward_leg(pass.leg) || fits_forward(state);
    if (fits) gap = arrival(rank, pass) - now;
    if (gap <= 0) return execute_pass(rank, pass, now);
    if (const auto later = fits ? later_pass(rank, now) : std::nullopt) {
      const StageCost& cost = costs_.of(stage_of(rank, later->leg));
      const double time = is_forward_leg(later->leg) ? cost.forward : cost.input;
      if (gap >= least_gap * time) return execute_pass(rank, *later, now);
    }
  }
  if (state.weights.empty() || gap < least_gap * costs_.of(state.weights.front())) return;
  execute(rank, state.weights.front(), now);
  state.weights.pop();
}

void VScheduler::execute(int rank, const Action& action, double now) {
  Rank& state = ranks_[rank];
  if (rows_[rank].empty()) state.start = now;
  rows_[rank].push_back(action);
  state.clock = now + costs_.of(action);
  events_.emplace(state.clock, rank);
}

void VScheduler::execute_pass(int rank, Pass pass, double now) {
  Rank& state = ranks_[rank];
  const int stage = stage_of(rank, pass.leg);
  const bool is_forward = is_forward_leg(pass.leg);
  execute(rank, {stage, is_forward ? Kind::kForward : Kind::kInput, pass.microbatch}, now);
  if (!is_forward) state.weights.push({stage, Kind::kWeight, pass.microbatch});
  ++state.done.at(pass.leg);
  end_of(rank, pass.leg, pass.microbatch) = state.clock;
  const int receiver = rank + (goes_down(pass.leg) ? 1 : -1);
  if (receiver >= 0 && receiver < size_.ranks) events_.emplace(arrival(receiver, pass), receiver);
}

std::optional<VScheduler::Result> VScheduler::run(const BuildingBlock& block) {
  ranks_.assign(size_.ranks, {});
  if (!make_orders(block)) return std::nullopt;
  rows_.assign(size_.ranks, {});
  ends_.assign(static_cast<std::size_t>(size_.ranks) * kLegs * size_.microbatches, kUnknown);
  for (events_.emplace(0, 0); !events_.empty();) {
    const auto [now, rank] = events_.top();
    events_.pop();
    if (now >= ranks_[rank].clock) choose(rank, now, block.least_gap);
  }
  Result result = {.rows = std::move(rows_)};
  for (const Rank& state : ranks_) {
    result.longest_span = std::max(result.longest_span, state.clock - state.start);
    result.makespan = std::max(result.makespan, state.clock);
  }
  return result;
}

// The middle turn is lengthened where two passes of a rank would otherwise fall on the same time.
BuildingBlock v_half_block(int ranks) { return {2, 1, {1, ranks % 2 == 0 ? 4.0 : 1.0, 1}}; }
BuildingBlock v_min_block(int ranks) { return {1, 1, {1, ranks % 3 == 0 ? 3.0 : 1.0, 1}}; }

std::vector<Row> v_half(ScheduleSize size) {
  return at_unit_costs(size, v_half_block(size.ranks), 2 * ((size.ranks + 2) / 2));
}

std::vector<Row> v_min(ScheduleSize size) {
  return at_unit_costs(size, v_min_block(size.ranks), 2 * ((size.ranks + 4) / 3));
}

}  // namespace stretto::detail::pipeline
