#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "pipeline/csv.h"
#include "pipeline/simulate.h"

namespace stretto::detail::pipeline {
namespace {

// Adds the actions that PyTorch's runtime needs. A receive is appended to its rank's row at the
// same moment as its send, so the two ranks have their transfers in the same order.
std::vector<Row> with_transfers(const Schedule& schedule, bool waits) {
  std::vector<Row> rows(schedule.ranks());
  std::vector<int> backwards(schedule.stages());
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    rows[schedule.rank_of(stage)].push_back({stage, Kind::kUnshard});
  }
  for (const Position last : computations_by_end_time(schedule)) {
    // The first action of a pair is written together with the second.
    if (schedule[last].paired) continue;
    const Row& source = schedule.rows()[last.rank];
    const int count = last.index > 0 && source[last.index - 1].paired ? 2 : 1;
    const Row cell(source.begin() + last.index + 1 - count, source.begin() + last.index + 1);
    Row& row = rows[last.rank];
    row.insert(row.end(), cell.begin(), cell.end());
    for (const Action& action : cell) {
      const bool forward = action.kind == Kind::kForward;
      if (const Position receiver = schedule.receiver_of(action);
          receiver.rank >= 0 && receiver.rank != last.rank) {
        row.push_back(
            {action.stage, forward ? Kind::kSendForward : Kind::kSendBackward, action.microbatch});
        rows[receiver.rank].push_back({schedule[receiver].stage,
                                       forward ? Kind::kRecvForward : Kind::kRecvBackward,
                                       action.microbatch});
      }
      // The gradient has come back, so the send of the activation has finished.
      const Position sender = schedule.sender_of(action);
      if (waits && !forward && sender.rank >= 0 && sender.rank != last.rank) {
        row.push_back({action.stage, Kind::kWaitSendForward, action.microbatch});
      }
      if (computes_weight_gradient(action.kind) &&
          ++backwards[action.stage] == schedule.microbatches()) {
        row.push_back({action.stage, Kind::kReduceGrad});
        if (waits) row.push_back({action.stage, Kind::kWaitReduceGrad});
        row.push_back({action.stage, Kind::kReshard});
      }
    }
  }
  if (!waits) return rows;
  // Nothing comes back for a gradient, so the waits for those sends go at the end of the row.
  for (Row& row : rows) {
    const std::size_t count = row.size();
    for (std::size_t index = 0; index < count; ++index) {
      const Action action = row[index];
      if (action.kind != Kind::kSendBackward) continue;
      row.push_back({action.stage, Kind::kWaitSendBackward, action.microbatch});
    }
  }
  return rows;
}

}  // namespace

std::string write_csv(const Schedule& schedule, CsvFormat format) {
  const bool transfers = format != CsvFormat::kComputeOnly;
  std::string text;
  const std::vector<Row> rows =
      transfers ? with_transfers(schedule, format == CsvFormat::kWaits) : schedule.rows();
  for (const Row& row : rows) {
    for (auto action = row.begin(); action != row.end(); ++action) {
      if (!transfers && !is_compute(action->kind)) continue;
      if (action->paired) {
        text += "(" + name_of(*action) + ";";
        ++action;
        text += name_of(*action) + ")OVERLAP_F_B,";
      } else {
        text += name_of(*action) + ",";
      }
    }
    text.back() = '\n';
  }
  return text;
}

}  // namespace stretto::detail::pipeline
