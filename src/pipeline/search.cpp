// A candidate fixes how far each rank's forwards run ahead of its input gradients. Playing it out
// then places each W where the rank would otherwise wait, or where memory runs short. A seeded
// local search varies those few numbers, and spends what is left of its budget on moving single
// actions.
#include "pipeline/search.h"

#include <algorithm>
#include <cmath>

#include "base/numbers.h"
#include "pipeline/player.h"

namespace stretto::detail::pipeline {
namespace {

// Each phase plays this many actions at most, and this many candidates for each rank.
constexpr std::int64_t kMaxActionsPlayed = 60'000'000;
constexpr std::int64_t kMaxPlaysPerRank = 5000;

class Search {
 public:
  Search(Shape shape, const Costs& costs, double memory, bool in_step)
      : shape_(shape),
        costs_(costs),
        player_(shape, costs, memory, in_step),
        most_ahead_(static_cast<int>(std::min<double>(shape.microbatches, memory + kMemorySlack))),
        plays_(std::min(kMaxPlaysPerRank * shape.ranks,
                        kMaxActionsPlayed / (std::int64_t{3} * shape.ranks * shape.microbatches))) {
    for (const StageCost& cost : costs.stages) {
      scale_ = std::max(scale_, (cost.forward + cost.input + cost.weight) / 3);
    }
  }

  Kinds run() {
    Kinds rows(shape_.ranks);
    player_.score(anneal(first_habits(), scale_), &rows);
    for (const auto pattern : {zb_h1, zb_h2}) {
      Kinds other(shape_.ranks);
      for (int rank = 0; rank < shape_.ranks; ++rank) {
        for (const Action& action : pattern(shape_, rank)) other[rank].push_back(action.kind);
      }
      if (player_.score(other) < player_.score(rows)) rows = std::move(other);
    }
    return anneal(std::move(rows), scale_ / 4);
  }

 private:
  int below(int bound) { return static_cast<int>(mix64(++draws_) % bound); }
  double fraction() { return below(1 << 20) / static_cast<double>(1 << 20); }

  // No rank may run further ahead than the one before it, or they would deadlock.
  void repair(Habits& habits) const {
    Habit limit = {most_ahead_, most_ahead_};
    for (Habit& habit : habits) {
      habit.ahead = std::clamp(habit.ahead, 1, limit.ahead);
      habit.warm_up = std::clamp(habit.warm_up, 1, std::min(limit.warm_up, habit.ahead));
      limit = habit;
    }
  }

  // Each rank warms up for `share` of the time that its first gradient takes to come back.
  Habits first_guess(double share, double idle) const {
    Habits habits(shape_.ranks);
    double round_trip = 0;
    for (int rank = shape_.ranks - 1; rank >= 0; --rank) {
      const StageCost& cost = costs_.of(rank);
      if (rank + 1 < shape_.ranks) round_trip += 2 * cost.transfer;
      const double forwards = cost.forward > 0 ? share * round_trip / cost.forward : most_ahead_;
      const int ahead = 1 + static_cast<int>(std::min<double>(std::round(forwards), most_ahead_));
      habits[rank] = {ahead, ahead, idle};
      round_trip += cost.forward + cost.input;
    }
    repair(habits);
    return habits;
  }

  void vary(Habits& habits) {
    const int first = below(shape_.ranks);
    const int last = below(2) == 0 ? first : first + below(shape_.ranks - first);
    const int change = below(2) == 0 ? 1 : -1;
    const int what = below(4);
    const double idle = scale_ * fraction() * fraction() * fraction() * shape_.ranks;
    for (int rank = below(4) == 0 ? 0 : first; rank <= last; ++rank) {
      if (what == 0) habits[rank].idle = idle;
      if (what == 1 || what == 2) habits[rank].ahead += change;
      if (what >= 2) habits[rank].warm_up += change;
    }
    repair(habits);
  }

  Habits first_habits() {
    Habits best;
    double best_score = kNever;
    // With little memory the lead must shrink from rank to rank all the way down.
    const double fitting = std::min(1.0, most_ahead_ / (2.0 * shape_.ranks));
    for (const double share : {0.0, fitting, 0.5, 0.75, 0.95, 1.0, 1.1}) {
      for (const double idle : {0.0, 0.5 * scale_, kNever}) {
        Habits habits = first_guess(share, idle);
        const double score = player_.score(habits);
        if (score >= best_score) continue;
        best_score = score;
        best = std::move(habits);
      }
    }
    return best;
  }

  // Moves one action of one rank by a few places.
  void vary(Kinds& rows) {
    constexpr int kFurthest = 6;
    const int length = 3 * shape_.microbatches;
    std::vector<Kind>& row = rows[below(shape_.ranks)];
    const int from = below(length - 1);
    const auto first = row.begin() + from;
    const auto last = row.begin() + std::min(length, from + 2 + below(kFurthest));
    std::rotate(first, below(2) == 0 ? first + 1 : last - 1, last);
  }

  // Each round starts from the best so far, and is ever less willing to go on from a worse one.
  template <class Candidate>
  Candidate anneal(Candidate best, double tolerance) {
    constexpr int kRounds = 4;
    double best_score = player_.score(best);
    Candidate trial;
    for (int round = 0; round < kRounds; ++round) {
      Candidate current = best;
      double current_score = best_score;
      const std::int64_t plays = plays_ / kRounds;
      for (std::int64_t left = plays; left > 0; --left) {
        trial = current;
        do {
          vary(trial);
        } while (below(3) == 0);
        const double score = player_.score(trial);
        const double heat = static_cast<double>(left) / static_cast<double>(plays) * fraction();
        if (score > current_score + tolerance * heat * heat) continue;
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

  Shape shape_;
  const Costs& costs_;
  Player player_;
  int most_ahead_;
  std::int64_t plays_;
  double scale_ = 0;  // The time of a typical action.
  std::uint64_t draws_ = 0;
};

}  // namespace

Schedule search(Shape shape, const Costs& costs, double memory, bool in_step) {
  const Kinds kinds = Search(shape, costs, memory, in_step).run();
  std::vector<Row> rows(shape.ranks);
  for (int rank = 0; rank < shape.ranks; ++rank) {
    std::array<int, 3> done{};
    for (const Kind kind : kinds[rank]) {
      rows[rank].push_back({rank, kind, done.at(static_cast<std::size_t>(kind))++});
    }
  }
  return Schedule(std::move(rows));
}

}  // namespace stretto::detail::pipeline
