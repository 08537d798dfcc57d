#pragma once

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
inline constexpr std::int64_t kMaxPasses = 1 << 20;  // Stages times microbatches.

enum class Kind : std::uint8_t {
  kForward,
  kInput,     // The gradient of a stage's input.
  kWeight,    // The gradient of its weights.
  kBackward,  // Both.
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
  // It and the next action are one cell, which starts when both can and ends when both have.
  bool paired = false;
  int cell = 0;  // Its column in a file, from 1; 0 if it is not from one.
};

using Row = std::vector<Action>;

// Where an action stands in a schedule.
struct Position {
  int rank = -1;
  int index = 0;
};

// What each rank does, in order. It is complete and free of deadlock, or it would not exist.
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

  // Of the F, the I or B (kInput), the W or B (kWeight), or a transfer. Rank -1 if there is none.
  Position find(int stage, Kind kind, int microbatch) const {
    return positions_[slot(stage, kind, microbatch)];
  }
  // The computation whose result this one takes from a neighbouring stage, if any.
  Position sender_of(const Action& action) const;
  // The one that takes its result.
  Position receiver_of(const Action& action) const;

  // All actions, each after those that it needs.
  const std::vector<Position>& order() const { return order_; }

 private:
  static constexpr int kSlotsPerPass = static_cast<int>(Kind::kUnshard);

  std::size_t slot(int stage, Kind kind, int microbatch) const {
    return (static_cast<std::size_t>(stage) * microbatches_ + microbatch) * kSlotsPerPass +
           static_cast<std::size_t>(kind);
  }

  // check.cpp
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

// As in PyTorch's files: "F", "SEND_B".
STRETTO_API std::string_view name_of(Kind kind);
// "2F0", "1REDUCE_GRAD".
STRETTO_API std::string name_of(const Action& action);

// Throws kInvalidArgument if a schedule of this size is empty or beyond the limits.
void check_size(std::int64_t ranks, std::int64_t stages, std::int64_t microbatches);

}  // namespace stretto::detail::pipeline
