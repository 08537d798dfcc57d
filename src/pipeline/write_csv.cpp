#include <algorithm>

#include "pipeline/csv.h"
#include "pipeline/simulate.h"

namespace stretto::detail::pipeline {
namespace {

// Each receive joins its rank's row at the moment of its send, so both ends have one order.
std::vector<Row> with_transfers(const Schedule& schedule, bool waits) {
  std::vector<Row> rows(schedule.ranks());
  std::vector<int> backwards(schedule.stages());
  for (int stage = 0; stage < schedule.stages(); ++stage) {
    rows[schedule.rank_of(stage)].push_back({stage, Kind::kUnshard});
  }
  for (const Position last : computations_by_end_time(schedule)) {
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
      // A gradient shows that the activation has arrived.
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
  for (Row& row : rows) {
    for (const Action& action : waits ? row : Row()) {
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
  for (const Row& row :
       transfers ? with_transfers(schedule, format == CsvFormat::kWaits) : schedule.rows()) {
    for (auto action = row.begin(); action != row.end(); ++action) {
      if (!transfers && !is_compute(action->kind)) continue;
      if (action->paired) {
        text += "(" + name_of(*action) + ";";
        text += name_of(*++action) + ")OVERLAP_F_B,";
      } else {
        text += name_of(*action) + ",";
      }
    }
    text.back() = '\n';
  }
  return text;
}

}  // namespace stretto::detail::pipeline
