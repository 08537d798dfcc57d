#include "pipeline/patterns.h"

#include <algorithm>
#include <array>
#include <deque>
#include <initializer_list>
#include <map>
#include <utility>
#include <vector>

namespace stretto::detail::pipeline {
namespace {

using enum Kind;

// Builds a row. Each stage takes the microbatches in order. Actions beyond the last microbatch are
// left out, so a pattern that assumes many microbatches also works for few.
class RowBuilder {
 public:
  explicit RowBuilder(int microbatches) : microbatches_(microbatches) {}

  // Adds the stage's next action of this kind. Returns false if the action was left out.
  bool add(int stage, Kind kind) {
    const int microbatch = counts_[stage][kind == kForward ? 0 : 1]++;
    if (kind == kInput) pending_weights_.push_back({stage, kWeight, microbatch});
    return append_if_in_range({stage, kind, microbatch});
  }
  void add_pair(int forward_stage, int backward_stage) {
    const bool first = add(forward_stage, kForward);
    if (add(backward_stage, kBackward) && first) row_[row_.size() - 2].paired = true;
  }
  // Adds the oldest W whose I has been added, of the given stage or else of any stage.
  void add_weight(int stage = -1) {
    const auto pending = stage < 0 ? pending_weights_.begin()
                                   : std::ranges::find(pending_weights_, stage, &Action::stage);
    if (pending == pending_weights_.end()) return;
    append_if_in_range(*pending);
    pending_weights_.erase(pending);
  }
  void add_split(int stage) {
    add(stage, kInput);
    add_weight(stage);
  }

  Row finish() {
    while (!pending_weights_.empty()) add_weight();
    return std::move(row_);
  }

 private:
  bool append_if_in_range(const Action& action) {
    if (action.microbatch < microbatches_) row_.push_back(action);
    return action.microbatch < microbatches_;
  }

  int microbatches_;
  // The numbers of forwards and of backwards so far, by stage.
  std::map<int, std::array<int, 2>> counts_;
  std::deque<Action> pending_weights_;
  Row row_;
};

template <class Body>
void repeat(int times, Body body) {
  for (int i = 0; i < times; ++i) body();
}

// The pattern with one stage on each rank: `warm_up` forwards, and then a forward and a backward in
// turn. Each W comes `lag` microbatches after its I.
Row alternate(ScheduleSize size, int rank, int warm_up, Kind backward, int lag) {
  RowBuilder row(size.microbatches);
  repeat(std::min(warm_up, size.microbatches), [&] { row.add(rank, kForward); });
  for (int done = 1; done <= size.microbatches; ++done) {
    row.add(rank, kForward);
    row.add(rank, backward);
    if (done > lag) row.add_weight();
  }
  return row.finish();
}

}  // namespace

std::vector<Row> rows_of(Row (*pattern)(ScheduleSize, int rank), ScheduleSize size) {
  std::vector<Row> rows(size.ranks);
  for (int rank = 0; rank < size.ranks; ++rank) rows[rank] = pattern(size, rank);
  return rows;
}

Row gpipe(ScheduleSize size, int rank) {
  return alternate(size, rank, size.microbatches, kBackward, 0);
}

Row one_f_one_b(ScheduleSize size, int rank) {
  return alternate(size, rank, size.ranks - 1 - rank, kBackward, 0);
}

Row zb_h1(ScheduleSize size, int rank) {
  return alternate(size, rank, size.ranks - 1 - rank, kInput, rank);
}

Row zb_h2(ScheduleSize size, int rank) {
  return alternate(size, rank, 2 * (size.ranks - 1 - rank), kInput, 2 * rank);
}

// Megatron's interleaved 1F1B. The microbatches are divided into rounds of at least one for each
// rank, and each round passes through this rank's stages, its model chunks, one after another.
Row interleaved(ScheduleSize size, int rank) {
  const auto [ranks, microbatches, chunks] = size;
  const int rounds = std::max(1, microbatches / ranks);
  const auto round_size = [&](int round) {
    return (size.microbatches + rounds - 1 - round) / rounds;
  };
  std::vector<int> chunk_order;
  for (int round = 0; round < rounds; ++round) {
    for (int chunk = 0; chunk < chunks; ++chunk)
      chunk_order.insert(chunk_order.end(), round_size(round), chunk);
  }
  const int total = static_cast<int>(chunk_order.size());
  const int warm_up = std::min(total, (chunks - 1) * round_size(0) + 2 * (ranks - 1 - rank));
  RowBuilder row(microbatches);
  for (int step = 0; step < total + warm_up; ++step) {
    if (step < total) row.add(chunk_order[step] * ranks + rank, kForward);
    if (step >= warm_up)
      row.add((chunks - 1 - chunk_order[step - warm_up]) * ranks + rank, kBackward);
  }
  return row.finish();
}

// In both V schedules a microbatch goes down the ranks, and comes back up through a second stage.
Row zb_v(ScheduleSize size, int rank) {
  const int down = rank;
  const int up = 2 * size.ranks - 1 - rank;
  const int below = size.ranks - rank;  // The ranks from this one to the bottom of the V.
  const int microbatches = std::max(size.microbatches, 2 * size.ranks - 1);
  RowBuilder row(size.microbatches);
  const auto step_up = [&] {
    row.add(up, kForward);
    row.add_split(up);
  };
  repeat(2 * below - 1, [&] { row.add(down, kForward); });
  repeat(rank, [&] {
    row.add(up, kForward);
    row.add(down, kForward);
  });
  repeat(below, step_up);
  repeat(microbatches - size.ranks, [&] {
    row.add(down, kForward);
    row.add_split(down);
    step_up();
  });
  repeat(rank, [&] {
    row.add(down, kInput);
    row.add(up, kInput);
  });
  repeat(below, [&] { row.add_split(down); });
  return row.finish();
}

Row dual_pipe_v(ScheduleSize size, int rank) {
  const int down = rank;
  const int up = 2 * size.ranks - 1 - rank;
  const int below = size.ranks - 1 - rank;
  const int microbatches = std::max(size.microbatches, 2 * size.ranks);
  RowBuilder row(size.microbatches);
  repeat(2 * below, [&] { row.add(down, kForward); });
  repeat(rank + 1, [&] {
    row.add(down, kForward);
    row.add(up, kForward);
  });
  repeat(below, [&] {
    row.add_split(up);
    row.add(up, kForward);
  });
  for (int step = 0; step <= microbatches - 2 * size.ranks + rank; ++step) {
    if (step == 0 && below == 0) {  // A pair would keep the rank above waiting.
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
  for (int step = 0; step < 2 * (rank + 1); ++step) {
    row.add(step % 2 == 0 ? up : down, step <= rank ? kBackward : kInput);
  }
  repeat(below, [&] {
    row.add_weight();
    row.add(down, kInput);
  });
  return row.finish();
}

}  // namespace stretto::detail::pipeline
