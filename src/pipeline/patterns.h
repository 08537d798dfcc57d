#pragma once

#include <vector>

#include "pipeline/schedule.h"

// The schedules that depend only on their size, and not on costs. Each function returns one rank's
// row.
namespace stretto::detail::pipeline {

struct ScheduleSize {
  int ranks = 0;
  int microbatches = 0;
  int stages_per_rank = 1;
};

Row gpipe(ScheduleSize size, int rank);
Row one_f_one_b(ScheduleSize size, int rank);
Row interleaved(ScheduleSize size, int rank);
Row zb_h1(ScheduleSize size, int rank);
Row zb_h2(ScheduleSize size, int rank);
Row zb_v(ScheduleSize size, int rank);
Row dual_pipe_v(ScheduleSize size, int rank);

std::vector<Row> rows_of(Row (*pattern)(ScheduleSize, int rank), ScheduleSize size);

}  // namespace stretto::detail::pipeline
