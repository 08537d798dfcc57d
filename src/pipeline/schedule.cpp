#include "pipeline/schedule.h"

#include <array>
#include <utility>

#include "base/errors.h"

namespace stretto::detail::pipeline {

Schedule::Schedule(std::vector<Row> rows) : rows_(std::move(rows)) {
  assign_stages();
  index_actions();
  for (int stage = 0; stage < stages(); ++stage) {
    for (int microbatch = 0; microbatch < microbatches_; ++microbatch) {
      check_pass(stage, microbatch);
    }
  }
  if (has_transfers_) {
    for (const Row& row : rows_) {
      for (const Action& action : row) check_transfers(action);
    }
    check_transfer_order();
  }
  check_reductions();
  find_order();
}

std::vector<int> Schedule::stages_of(int rank) const {
  std::vector<int> found;
  for (int stage = 0; stage < stages(); ++stage) {
    if (stage_to_rank_[stage] == rank) found.push_back(stage);
  }
  return found;
}

Position Schedule::sender_of(const Action& action) const {
  if (action.kind == Kind::kForward && action.stage > 0) {
    return find(action.stage - 1, Kind::kForward, action.microbatch);
  }
  if (computes_input_gradient(action.kind) && action.stage + 1 < stages()) {
    return find(action.stage + 1, Kind::kInput, action.microbatch);
  }
  return {};
}

Position Schedule::receiver_of(const Action& action) const {
  if (action.kind == Kind::kForward && action.stage + 1 < stages()) {
    return find(action.stage + 1, Kind::kForward, action.microbatch);
  }
  if (computes_input_gradient(action.kind) && action.stage > 0) {
    return find(action.stage - 1, Kind::kInput, action.microbatch);
  }
  return {};
}

std::string_view name_of(Kind kind) {
  constexpr std::array<std::string_view, kKinds> kNames = {"F",           "I",
                                                           "W",           "B",
                                                           "SEND_F",      "RECV_F",
                                                           "SEND_B",      "RECV_B",
                                                           "WAIT_SEND_F", "WAIT_SEND_B",
                                                           "UNSHARD",     "RESHARD",
                                                           "REDUCE_GRAD", "WAIT_REDUCE_GRAD"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string name_of(const Action& action) {
  std::string name = std::to_string(action.stage).append(name_of(action.kind));
  return has_microbatch(action.kind) ? name + std::to_string(action.microbatch) : name;
}

void check_size(std::int64_t ranks, std::int64_t stages, std::int64_t microbatches) {
  const auto check = [](const char* what, std::int64_t count, std::int64_t limit) {
    if (count < 1 || count > limit)
      reject("a schedule has 1 to ", limit, " ", what, ", not ", count);
  };
  check("ranks", ranks, kMaxRanks);
  check("stages", stages, kMaxStages);
  check("microbatches", microbatches, kMaxMicrobatches);
  if (stages * microbatches > kMaxPasses) {
    reject("stages times microbatches may be ", kMaxPasses, " at most, not ", stages, " x ",
           microbatches);
  }
}

}  // namespace stretto::detail::pipeline
