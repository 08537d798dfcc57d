#include "pipeline/patterns.h"

#include <algorithm>
#include <array>
#include <deque>
#include <initializer_list>
#include <map>
#include <utility>

namespace stretto::detail::pipeline {
namespace {

using enum Kind;

// Writes a row. Each stage takes the microbatches in order, and those beyond the last are left out.
class Writer {
 public:
  explicit Writer(int microbatches) : microbatches_(microbatches) {}

  // False if it was left out.
  bool add(int stage, Kind kind) {
    const int microbatch = counts_[stage][kind == kForward ? 0 : 1]++;
    if (kind == kInput) owed_.push_back({stage, kWeight, microbatch});
    return put({stage, kind, microbatch});
  }
  void add_pair(int forward_stage, int backward_stage) {
    const bool first = add(forward_stage, kForward);
    if (add(backward_stage, kBackward) && first) row_[row_.size() - 2].paired = true;
  }
  // The oldest W that is owed, by this stage if one is named.
  void add_weight(int stage = -1) {
    const auto owed = stage < 0 ? owed_.begin() : std::ranges::find(owed_, stage, &Action::stage);
    if (owed == owed_.end()) return;
    put(*owed);
    owed_.erase(owed);
  }
  void add_split(int stage) {
    add(stage, kInput);
    add_weight(stage);
  }

  Row finish() {
    while (!owed_.empty()) add_weight();
    return std::move(row_);
  }

 private:
  bool put(const Action& action) {
    if (action.microbatch < microbatches_) row_.push_back(action);
    return action.microbatch < microbatches_;
  }

  int microbatches_;
  std::map<int, std::array<int, 2>> counts_;
  std::deque<Action> owed_;
  Row row_;
};

template <class Body>
void repeat(int times, Body body) {
  for (int i = 0; i < times; ++i) body();
}

// A stage a rank: `ahead` forwards, then F and backward in turn, with W trailing by `lag`.
Row alternate(Shape shape, int rank, int ahead, Kind backward, int lag) {
  Writer row(shape.microbatches);
  repeat(std::min(ahead, shape.microbatches), [&] { row.add(rank, kForward); });
  for (int done = 1; done <= shape.microbatches; ++done) {
    row.add(rank, kForward);
    row.add(rank, backward);
    if (done > lag) row.add_weight();
  }
  return row.finish();
}

}  // namespace

Row gpipe(Shape shape, int rank) {
  return alternate(shape, rank, shape.microbatches, kBackward, 0);
}

Row one_f_one_b(Shape shape, int rank) {
  return alternate(shape, rank, shape.ranks - 1 - rank, kBackward, 0);
}

Row zb_h1(Shape shape, int rank) {
  return alternate(shape, rank, shape.ranks - 1 - rank, kInput, rank);
}

Row zb_h2(Shape shape, int rank) {
  return alternate(shape, rank, 2 * (shape.ranks - 1 - rank), kInput, 2 * rank);
}

// Microbatches go in rounds of at least one for each rank, through one stage after another.
Row interleaved(Shape shape, int rank) {
  const auto [ranks, microbatches, chunks] = shape;
  const int rounds = std::max(1, microbatches / ranks);
  const auto round_size = [&](int round) {
    return (shape.microbatches + rounds - 1 - round) / rounds;
  };
  std::vector<int> turns;
  for (int round = 0; round < rounds; ++round) {
    for (int chunk = 0; chunk < chunks; ++chunk)
      turns.insert(turns.end(), round_size(round), chunk);
  }
  const int total = static_cast<int>(turns.size());
  const int ahead = std::min(total, (chunks - 1) * round_size(0) + 2 * (ranks - 1 - rank));
  Writer row(microbatches);
  for (int turn = 0; turn < total + ahead; ++turn) {
    if (turn < total) row.add(turns[turn] * ranks + rank, kForward);
    if (turn >= ahead) row.add((chunks - 1 - turns[turn - ahead]) * ranks + rank, kBackward);
  }
  return row.finish();
}

// In both V schedules a microbatch goes down the ranks, and comes back up through a second stage.
Row zb_v(Shape shape, int rank) {
  const int down = rank;
  const int up = 2 * shape.ranks - 1 - rank;
  const int below = shape.ranks - rank;  // Counting this rank.
  const int microbatches = std::max(shape.microbatches, 2 * shape.ranks - 1);
  Writer row(shape.microbatches);
  const auto turn_up = [&] {
    row.add(up, kForward);
    row.add_split(up);
  };
  repeat(2 * below - 1, [&] { row.add(down, kForward); });
  repeat(rank, [&] {
    row.add(up, kForward);
    row.add(down, kForward);
  });
  repeat(below, turn_up);
  repeat(microbatches - shape.ranks, [&] {
    row.add(down, kForward);
    row.add_split(down);
    turn_up();
  });
  repeat(rank, [&] {
    row.add(down, kInput);
    row.add(up, kInput);
  });
  repeat(below, [&] { row.add_split(down); });
  return row.finish();
}

Row dual_pipe_v(Shape shape, int rank) {
  const int down = rank;
  const int up = 2 * shape.ranks - 1 - rank;
  const int below = shape.ranks - 1 - rank;
  const int microbatches = std::max(shape.microbatches, 2 * shape.ranks);
  Writer row(shape.microbatches);
  repeat(2 * below, [&] { row.add(down, kForward); });
  repeat(rank + 1, [&] {
    row.add(down, kForward);
    row.add(up, kForward);
  });
  repeat(below, [&] {
    row.add_split(up);
    row.add(up, kForward);
  });
  for (int turn = 0; turn <= microbatches - 2 * shape.ranks + rank; ++turn) {
    if (turn == 0 && below == 0) {  // A pair would keep the rank above waiting.
      row.add(down, kForward);
      row.add(up, kBackward);
    } else {
      row.add_pair(down, up);
    }
    row.add_pair(up, down);
  }
  repeat(below, [&] {
    row.add(up, kBackward);
    row.add_pair(up, down);
  });
  for (int turn = 0; turn < 2 * (rank + 1); ++turn) {
    row.add(turn % 2 == 0 ? up : down, turn <= rank ? kBackward : kInput);
  }
  repeat(below, [&] {
    row.add_weight();
    row.add(down, kInput);
  });
  return row.finish();
}

}  // namespace stretto::detail::pipeline
