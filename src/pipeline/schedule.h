#pragma once

// A pipeline schedule, in the terms of PyTorch's schedule files. Each rank has a row of actions,
// which it runs in order. A cell of a row holds one action, or a pair that overlaps.
//
// The computations go by their letters in those files. F is the forward of one microbatch through
// one stage. B is its backward, which can be split into I, the gradient of the stage's input, and
// W, the gradient of its weights. Only I is needed by the stage before, so W can wait and fill a
// bubble.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "stretto/export.h"

namespace stretto::detail::pipeline {

inline constexpr int kMaxRanks = 4096;
inline constexpr int kMaxStages = 16384;
inline constexpr int kMaxMicrobatches = 65536;
// A pass is one microbatch going through one stage, forward and backward.
inline constexpr std::int64_t kMaxPasses = 1 << 20;

enum class Kind : std::uint8_t {
  kForward,
  kInput,     // The gradient of a stage's input.
  kWeight,    // The gradient of its weights.
  kBackward,  // Both gradients at once.
  // The rest are what PyTorch adds to a schedule before it runs it.
  kSendForward,
  kRecvForward,
  kSendBackward,
  kRecvBackward,
  kWaitSendForward,
  kWaitSendBackward,
  kUnshard,
  kReshard,
  kReduceGrad,
  kWaitReduceGrad,
};
inline constexpr int kKinds = 14;

constexpr bool is_compute(Kind kind) { return kind <= Kind::kBackward; }
constexpr bool is_send_wait(Kind kind) {
  return kind == Kind::kWaitSendForward || kind == Kind::kWaitSendBackward;
}
constexpr bool has_microbatch(Kind kind) { return kind < Kind::kUnshard; }
constexpr bool computes_input_gradient(Kind kind) {
  return kind == Kind::kInput || kind == Kind::kBackward;
}
constexpr bool computes_weight_gradient(Kind kind) {
  return kind == Kind::kWeight || kind == Kind::kBackward;
}

struct Action {
  int stage = 0;
  Kind kind = Kind::kForward;
  int microbatch = 0;
  // This action and the next share one cell (OVERLAP_F_B). The cell starts when both have their
  // inputs, and its results leave when both have ended.
  bool paired = false;
  int cell = 0;  // The action's column in a file, from 1; 0 if it was not read from a file.
};

using Row = std::vector<Action>;

// Where an action stands in a schedule.
struct Position {
  int rank = -1;
  int index = 0;
};

// What each rank does, in order. The constructor proves it complete and free of deadlock.
class STRETTO_API Schedule {
 public:
  // Throws kInvalidArgument with the rank, the cell and the reason of the first fault.
  explicit Schedule(std::vector<Row> rows);

  const std::vector<Row>& rows() const { return rows_; }
  const Action& operator[](Position position) const { return rows_[position.rank][position.index]; }
  int ranks() const { return static_cast<int>(rows_.size()); }
  int stages() const { return static_cast<int>(stage_to_rank_.size()); }
  int microbatches() const { return microbatches_; }
  int rank_of(int stage) const { return stage_to_rank_[stage]; }
  std::vector<int> stages_of(int rank) const;

  // The position of an action; its rank is -1 if the schedule has no such action. kInput finds an I
  // or a B, and kWeight a W or a B.
  Position find(int stage, Kind kind, int microbatch) const {
    return positions_[slot(stage, kind, microbatch)];
  }
  // The computation on a neighbouring stage whose result is this action's input; rank -1 if none.
  Position sender_of(const Action& action) const;
  // The computation on a neighbouring stage whose input is this action's result; rank -1 if none.
  Position receiver_of(const Action& action) const;

  // All actions in a topological order: each comes after those that it depends on.
  const std::vector<Position>& order() const { return order_; }

 private:
  static constexpr int kSlotsPerPass = static_cast<int>(Kind::kUnshard);

  std::size_t slot(int stage, Kind kind, int microbatch) const {
    return (static_cast<std::size_t>(stage) * microbatches_ + microbatch) * kSlotsPerPass +
           static_cast<std::size_t>(kind);
  }

  // These are defined in check.cpp.
  void assign_stages();
  void index_actions();
  void check_pass(int stage, int microbatch) const;
  void check_transfers(const Action& action) const;
  void check_transfer_order() const;
  void check_reductions() const;
  void find_order();
  Position awaited_by(Position position, const std::vector<int>& next) const;
  [[noreturn]] void reject_cycle(const std::vector<int>& next) const;
  std::string where(Position position) const;

  std::vector<Row> rows_;
  std::vector<int> stage_to_rank_;
  int microbatches_ = 0;
  bool has_transfers_ = false;
  std::vector<Position> positions_;
  std::vector<Position> order_;
};

// The kind's name in PyTorch's files, such as "F" or "SEND_B".
STRETTO_API std::string_view name_of(Kind kind);
// The action's name in PyTorch's files, such as "2F0" or "1REDUCE_GRAD".
STRETTO_API std::string name_of(const Action& action);

// Throws kInvalidArgument if a schedule of this size is empty or beyond the limits.
void check_size(std::int64_t ranks, std::int64_t stages, std::int64_t microbatches);

}  // namespace stretto::detail::pipeline
