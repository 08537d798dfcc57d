// The search is simulated annealing with a fixed seed, in two phases. In the first, a candidate is
// a Heuristic for each rank, which fixes how far the rank's forwards run ahead of its input
// gradients. The greedy scheduler then puts each W where the rank would otherwise wait, or where
// memory runs short. The second phase takes the best rows, and moves single actions within them.
#include "pipeline/search.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/numbers.h"
#include "pipeline/greedy_scheduler.h"
#include "pipeline/seeded_random.h"

namespace stretto::detail::pipeline {
namespace {

// Each phase simulates at most this many actions, and at most this many candidates for each rank.
constexpr std::int64_t kMaxActionsEvaluated = 60'000'000;
constexpr std::int64_t kMaxEvaluationsPerRank = 5000;

class Search {
 public:
  Search(ScheduleSize size, const Costs& costs, double memory, bool step_barrier)
      : size_(size),
        costs_(costs),
        greedy_(size, costs, memory, step_barrier),
        max_lead_(static_cast<int>(std::min<double>(size.microbatches, memory + kMemorySlack))),
        evaluations_(
            std::min(kMaxEvaluationsPerRank * size.ranks,
                     kMaxActionsEvaluated / (std::int64_t{3} * size.ranks * size.microbatches))) {
    for (const StageCost& cost : costs.stages) {
      action_time_ = std::max(action_time_, (cost.forward + cost.input + cost.weight) / 3);
    }
  }

  KindRows run() {
    KindRows rows(size_.ranks);
    greedy_.score(anneal(initial_heuristics(), action_time_), &rows);
    for (const auto pattern : {zb_h1, zb_h2}) {
      KindRows other(size_.ranks);
      for (int rank = 0; rank < size_.ranks; ++rank) {
        for (const Action& action : pattern(size_, rank)) other[rank].push_back(action.kind);
      }
      if (greedy_.score(other) < greedy_.score(rows)) rows = std::move(other);
    }
    return anneal(std::move(rows), action_time_ / 4);
  }

 private:
  // Clamps the heuristics so that no rank runs further ahead than the one before it, which would
  // deadlock.
  void repair(Heuristics& heuristics) const {
    Heuristic limit = {max_lead_, max_lead_};
    for (Heuristic& heuristic : heuristics) {
      heuristic.max_lead = std::clamp(heuristic.max_lead, 1, limit.max_lead);
      heuristic.warm_up =
          std::clamp(heuristic.warm_up, 1, std::min(limit.warm_up, heuristic.max_lead));
      limit = heuristic;
    }
  }

  // Each rank warms up for the fraction `share` of the time until its first gradient comes back.
  Heuristics first_guess(double share, double idle) const {
    Heuristics heuristics(size_.ranks);
    double round_trip = 0;
    for (int rank = size_.ranks - 1; rank >= 0; --rank) {
      const StageCost& cost = costs_.of(rank);
      if (rank + 1 < size_.ranks) round_trip += 2 * cost.transfer;
      const double forwards = cost.forward > 0 ? share * round_trip / cost.forward : max_lead_;
      const int max_lead = 1 + static_cast<int>(std::min<double>(std::round(forwards), max_lead_));
      heuristics[rank] = {max_lead, max_lead, idle};
      round_trip += cost.forward + cost.input;
    }
    repair(heuristics);
    return heuristics;
  }

  // Each rank warms up until its first gradient comes back. It runs one more forward, which delays
  // that gradient for the ranks before it, if it would otherwise wait for more than the share
  // `longest_wait` of a forward.
  Heuristics timed_guess(double longest_wait, int growth, double idle) const {
    Heuristics heuristics(size_.ranks);
    double round_trip = 0;
    for (int rank = size_.ranks - 1; rank >= 0; --rank) {
      const StageCost& cost = costs_.of(rank);
      if (rank + 1 < size_.ranks) round_trip += 2 * cost.transfer;
      const double fitting =
          cost.forward > 0 ? round_trip / cost.forward + 1 - longest_wait : max_lead_;
      const int forwards = static_cast<int>(std::min<double>(fitting, max_lead_ - 1));
      heuristics[rank] = {1 + forwards, 1 + forwards + growth, idle};
      round_trip = std::max(round_trip, forwards * cost.forward) + cost.forward + cost.input;
    }
    repair(heuristics);
    return heuristics;
  }

  // Changes the heuristics of one rank, or of a range of neighbouring ranks.
  void mutate(Heuristics& heuristics) {
    const int first = random_.below(size_.ranks);
    const int last = random_.below(2) == 0 ? first : first + random_.below(size_.ranks - first);
    const int change = random_.below(2) == 0 ? 1 : -1;
    enum Parameter : std::uint8_t { kIdle, kMaxLead, kMaxLeadAndWarmUp, kWarmUp, kChoices };
    const int what = random_.below(kChoices);
    // The product of three random fractions favours short times.
    const double idle =
        action_time_ * random_.fraction() * random_.fraction() * random_.fraction() * size_.ranks;
    for (int rank = random_.below(4) == 0 ? 0 : first; rank <= last; ++rank) {
      Heuristic& heuristic = heuristics[rank];
      if (what == kIdle) heuristic.idle = idle;
      if (what == kMaxLead || what == kMaxLeadAndWarmUp) heuristic.max_lead += change;
      if (what == kWarmUp || what == kMaxLeadAndWarmUp) heuristic.warm_up += change;
    }
    repair(heuristics);
  }

  Heuristics initial_heuristics() {
    Heuristics best;
    double best_score = kNever;
    const auto consider = [&](Heuristics heuristics) {
      const double score = greedy_.score(heuristics);
      if (score >= best_score) return;
      best_score = score;
      best = std::move(heuristics);
    };
    // With little memory the lead must shrink evenly from the first rank to the last; this share
    // makes it do so.
    const double fitting = std::min(1.0, max_lead_ / (2.0 * size_.ranks));
    for (const double share : {0.0, fitting, 0.5, 0.75, 0.95, 1.0, 1.1}) {
      for (const double idle : {0.0, 0.5 * action_time_, kNever})
        consider(first_guess(share, idle));
    }
    // The size of this grid is chosen so that it costs about a sixth of one phase of annealing.
    const int steps = static_cast<int>(std::min(std::sqrt(evaluations_ / 18), 20.0));
    for (int wait = 1; wait <= steps; ++wait) {
      for (int idle = 0; idle < steps; ++idle) {
        for (const int growth : {0, 1, 2}) {
          consider(timed_guess(1.0 * wait / steps, growth, 2 * action_time_ * idle / steps));
        }
      }
    }
    return best;
  }

  // Moves one action of one rank by a few places.
  void mutate(KindRows& rows) {
    constexpr int kMaxDistance = 6;
    const int length = 3 * size_.microbatches;
    std::vector<Kind>& row = rows[random_.below(size_.ranks)];
    const int from = random_.below(length - 1);
    const auto first = row.begin() + from;
    const auto last = row.begin() + std::min(length, from + 2 + random_.below(kMaxDistance));
    std::rotate(first, random_.below(2) == 0 ? first + 1 : last - 1, last);
  }

  // Each round restarts from the best candidate so far. It accepts a worse candidate within a
  // tolerance, which falls during the round and from one round to the next.
  template <class Candidate>
  Candidate anneal(Candidate best, double tolerance) {
    constexpr int kRounds = 4;
    double best_score = greedy_.score(best);
    Candidate trial;
    for (int round = 0; round < kRounds; ++round) {
      Candidate current = best;
      double current_score = best_score;
      const std::int64_t evaluations = evaluations_ / kRounds;
      for (std::int64_t left = evaluations; left > 0; --left) {
        trial = current;
        do {
          mutate(trial);
        } while (random_.below(3) == 0);
        const double score = greedy_.score(trial);
        const double temperature =
            static_cast<double>(left) / static_cast<double>(evaluations) * random_.fraction();
        if (score > current_score + tolerance * temperature * temperature) continue;
        std::swap(current, trial);
        current_score = score;
        if (score >= best_score) continue;
        best = current;
        best_score = score;
      }
      tolerance /= 4;
    }
    return best;
  }

  ScheduleSize size_;
  const Costs& costs_;
  GreedyScheduler greedy_;
  int max_lead_;
  std::int64_t evaluations_;
  double action_time_ = 0;  // The time of a typical action.
  SeededRandom random_;
};

}  // namespace

Schedule search(ScheduleSize size, const Costs& costs, double memory, bool step_barrier) {
  const KindRows kinds = Search(size, costs, memory, step_barrier).run();
  std::vector<Row> rows(size.ranks);
  for (int rank = 0; rank < size.ranks; ++rank) {
    std::array<int, 3> done{};
    for (const Kind kind : kinds[rank]) {
      rows[rank].push_back({rank, kind, done.at(static_cast<std::size_t>(kind))++});
    }
  }
  return Schedule(std::move(rows));
}

}  // namespace stretto::detail::pipeline
