// The checks that Schedule's constructor runs. They prove it complete and free of deadlock.
#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/numbers.h"
#include "pipeline/schedule.h"

namespace stretto::detail::pipeline {
namespace {

// The kind of send that carries away the result of a computation of this kind.
constexpr Kind send_after(Kind kind) {
  return kind == Kind::kForward ? Kind::kSendForward : Kind::kSendBackward;
}
// The kind of receive that brings the input of a computation of this kind.
constexpr Kind recv_before(Kind kind) {
  return kind == Kind::kForward ? Kind::kRecvForward : Kind::kRecvBackward;
}
constexpr bool is_send(Kind kind) {
  return kind == Kind::kSendForward || kind == Kind::kSendBackward;
}
constexpr bool is_recv(Kind kind) {
  return kind == Kind::kRecvForward || kind == Kind::kRecvBackward;
}

// The computation, on the transfer's own stage, whose input or result the transfer carries.
Action computation_of(const Action& transfer) {
  const bool forward = transfer.kind == Kind::kSendForward || transfer.kind == Kind::kRecvForward ||
                       transfer.kind == Kind::kWaitSendForward;
  return {transfer.stage, forward ? Kind::kForward : Kind::kInput, transfer.microbatch};
}

}  // namespace

// Names an action for a message: "rank 0, cell 2 (0W0)". Two paired actions count as one cell.
std::string Schedule::where(Position position) const {
  const Action& action = (*this)[position];
  const Row& row = rows_[position.rank];
  const auto pairs = std::count_if(row.begin(), row.begin() + position.index,
                                   [](const Action& earlier) { return earlier.paired; });
  return cat("rank ", position.rank, ", cell ",
             action.cell > 0 ? action.cell : position.index + 1 - pairs, " (", name_of(action),
             ")");
}

void Schedule::assign_stages() {
  check_size(std::ssize(rows_), 1, 1);
  for (int rank = 0; rank < ranks(); ++rank) {
    if (rows_[rank].empty()) reject("rank ", rank, " has nothing to do");
    for (int index = 0; index < std::ssize(rows_[rank]); ++index) {
      const Action& action = rows_[rank][index];
      if (action.stage >= kMaxStages || action.microbatch >= kMaxMicrobatches) {
        reject(where({rank, index}), ": a schedule has at most ", kMaxStages, " stages and ",
               kMaxMicrobatches, " microbatches");
      }
      stage_to_rank_.resize(std::max(stages(), action.stage + 1), -1);
      microbatches_ = std::max(microbatches_, action.microbatch + 1);
      const int owner = std::exchange(stage_to_rank_[action.stage], rank);
      if (owner >= 0 && owner != rank) {
        reject(where({rank, index}), ": stage ", action.stage, " is already on rank ", owner);
      }
    }
  }
  check_size(ranks(), stages(), microbatches_);
  if (const auto gap = std::ranges::find(stage_to_rank_, -1); gap != stage_to_rank_.end()) {
    reject("stage ", gap - stage_to_rank_.begin(),
           " is missing: no rank has it, but there is a stage ", stages() - 1);
  }
}

// Fills the table that `find` reads. A B is entered both as an I and as a W.
void Schedule::index_actions() {
  positions_.resize(slot(stages(), Kind::kForward, 0));
  for (int rank = 0; rank < ranks(); ++rank) {
    for (int index = 0; index < std::ssize(rows_[rank]); ++index) {
      const Action& action = rows_[rank][index];
      const auto take = [&](Kind kind) {
        const Position earlier =
            std::exchange(positions_[slot(action.stage, kind, action.microbatch)], {rank, index});
        if (earlier.rank >= 0) {
          reject(where({rank, index}), ": repeated; ", where(earlier), " has done that");
        }
      };
      if (action.kind == Kind::kBackward) {
        take(Kind::kInput);
        take(Kind::kWeight);
      } else if (has_microbatch(action.kind)) {
        take(action.kind);
        has_transfers_ |= !is_compute(action.kind);
      }
    }
  }
}

// Checks that one microbatch has its F, I and W on one stage, in that order.
void Schedule::check_pass(int stage, int microbatch) const {
  const Position forward = find(stage, Kind::kForward, microbatch);
  const Position input = find(stage, Kind::kInput, microbatch);
  const Position weight = find(stage, Kind::kWeight, microbatch);
  const auto missing = [&](Kind kind, Position partner) {
    reject(partner.rank >= 0 ? where(partner) : cat("rank ", rank_of(stage)), ": ",
           name_of(Action{stage, kind, microbatch}), " is missing",
           kind == Kind::kBackward ? " (or its I and W)" : "");
  };
  if (forward.rank < 0) missing(Kind::kForward, input);
  if (input.rank < 0 && weight.rank < 0) missing(Kind::kBackward, forward);
  if (input.rank < 0) missing(Kind::kInput, weight);
  if (weight.rank < 0) missing(Kind::kWeight, input);
  if (weight.index < input.index) reject(where(weight), ": W before I, which is at ", where(input));
  if (input.index < forward.index) {
    reject(where(input), ": ", name_of((*this)[input].kind), " before F, which is at ",
           where(forward));
  }
}

// Checks that a computation has a send or a receive exactly where its neighbouring stage is on
// another rank, with the receive before the computation and the send after it.
void Schedule::check_transfers(const Action& action) const {
  if (!has_microbatch(action.kind) || action.kind == Kind::kWeight) return;
  const Action served = is_compute(action.kind) ? action : computation_of(action);
  const Position position = find(
      served.stage, served.kind == Kind::kForward ? served.kind : Kind::kInput, served.microbatch);
  if (is_send_wait(action.kind)) {
    const Position wait = find(action.stage, action.kind, action.microbatch);
    const Position send = find(action.stage, send_after(served.kind), action.microbatch);
    if (send.rank < 0 || send.index > wait.index) reject(where(wait), ": no such send precedes it");
  }
  for (const auto& [kind, partner] : {std::pair{send_after(served.kind), receiver_of(served)},
                                      std::pair{recv_before(served.kind), sender_of(served)}}) {
    const Position transfer = find(served.stage, kind, served.microbatch);
    const bool needed = partner.rank >= 0 && partner.rank != position.rank;
    if (needed && transfer.rank < 0) {
      reject(where(position), ": ", name_of(Action{served.stage, kind, served.microbatch}),
             " is missing");
    }
    if (transfer.rank < 0) continue;
    if (!needed) reject(where(transfer), ": there is no stage on another rank at its other end");
    if (is_send(kind) != (transfer.index > position.index)) {
      reject(where(transfer), ": must come ", is_send(kind) ? "after " : "before ",
             where(position));
    }
  }
}

// PyTorch matches the transfers between two ranks by their order alone.
void Schedule::check_transfer_order() const {
  for (int rank = 0; rank < ranks(); ++rank) {
    std::map<int, Position> last_sends;  // The latest send seen from each sending rank.
    for (int index = 0; index < std::ssize(rows_[rank]); ++index) {
      if (!is_recv(rows_[rank][index].kind)) continue;
      const Action& sender = (*this)[sender_of(computation_of(rows_[rank][index]))];
      const Position send = find(sender.stage, send_after(sender.kind), sender.microbatch);
      const Position last = std::exchange(last_sends[send.rank], send);
      if (send.index < last.index) {
        reject(where({rank, index}), ": receives are in another order than their sends; ",
               where(send), " is sent before ", where(last),
               ". PyTorch would silently swap the two tensors; if this file was made with "
               "defer_pp_recv=True, turn that off");
      }
    }
  }
}

// Checks that a stage's REDUCE_GRAD comes at most once, and after all of the stage's backwards.
void Schedule::check_reductions() const {
  std::vector<int> backwards(stages());
  for (int rank = 0; rank < ranks(); ++rank) {
    for (int index = 0; index < std::ssize(rows_[rank]); ++index) {
      const Action& action = rows_[rank][index];
      int& count = backwards[action.stage];
      if (action.kind == Kind::kReduceGrad && count != microbatches_) {
        reject(where({rank, index}), count > microbatches_
                                         ? ": repeated"
                                         : ": it comes before its stage's last backward");
      }
      if (computes_weight_gradient(action.kind) || action.kind == Kind::kReduceGrad) ++count;
    }
  }
}

// The action that the cell at `position` is blocked on, when the next action of each rank r is
// next[r]. The result has the rank -1 if the cell can run.
Position Schedule::awaited_by(Position position, const std::vector<int>& next) const {
  if (is_send_wait((*this)[position].kind)) {
    const Action& receiver = (*this)[receiver_of(computation_of((*this)[position]))];
    const Position recv = find(receiver.stage, recv_before(receiver.kind), receiver.microbatch);
    return recv.index >= next[recv.rank] ? recv : Position{};
  }
  const int last = position.index + ((*this)[position].paired ? 1 : 0);
  for (int index = position.index; index <= last; ++index) {
    Position sender = sender_of(rows_[position.rank][index]);
    if (sender.rank < 0 || (sender.rank == position.rank && sender.index < index)) continue;
    if (has_transfers_ && sender.rank != position.rank) {
      const Action& action = (*this)[sender];
      sender = find(action.stage, send_after(action.kind), action.microbatch);
    }
    if (sender.index >= next[sender.rank]) return sender;
  }
  return {};
}

// Runs every rank as far as it can go, and records the order. A rank that is left over is in a
// deadlock, or waits for one.
void Schedule::find_order() {
  std::vector<int> next(ranks());
  std::vector<int> ready = iota(ranks());
  std::vector<std::vector<int>> waiting_for(ranks());
  while (!ready.empty()) {
    const int rank = ready.back();
    ready.pop_back();
    const int before = next[rank];
    while (next[rank] < std::ssize(rows_[rank])) {
      if (const Position awaited = awaited_by({rank, next[rank]}, next); awaited.rank >= 0) {
        waiting_for[awaited.rank].push_back(rank);
        break;
      }
      if (rows_[rank][next[rank]].paired) order_.push_back({rank, next[rank]++});
      order_.push_back({rank, next[rank]++});
    }
    if (next[rank] == before) continue;
    ready.insert(ready.end(), waiting_for[rank].begin(), waiting_for[rank].end());
    waiting_for[rank].clear();
  }
  for (int rank = 0; rank < ranks(); ++rank) {
    if (next[rank] < std::ssize(rows_[rank])) reject_cycle(next);
  }
}

void Schedule::reject_cycle(const std::vector<int>& next) const {
  constexpr int kMaxShown = 8;
  int rank = 0;
  while (next[rank] == std::ssize(rows_[rank])) ++rank;
  // Every stuck rank awaits a stuck rank, so this many steps end inside a cycle.
  for (int step = 0; step < ranks(); ++step) rank = awaited_by({rank, next[rank]}, next).rank;
  std::string cycle;
  int shown = 0;
  for (const int first = rank; shown == 0 || rank != first; ++shown) {
    const Position awaited = awaited_by({rank, next[rank]}, next);
    if (shown < kMaxShown) {
      cycle += cat(shown > 0 ? "; " : "", where({rank, next[rank]}), " waits for ", where(awaited));
    }
    rank = awaited.rank;
  }
  reject("deadlock, in a cycle: ", cycle,
         shown > kMaxShown ? cat("; and so on through ", shown, " ranks") : "");
}

}  // namespace stretto::detail::pipeline
