#pragma once

#include "pipeline/schedule.h"

// The schedules that follow from their size alone. Each function gives one rank's row.
namespace stretto::detail::pipeline {

struct Shape {
  int ranks = 0;
  int microbatches = 0;
  int stages_per_rank = 1;
};

Row gpipe(Shape shape, int rank);
Row one_f_one_b(Shape shape, int rank);
Row interleaved(Shape shape, int rank);
Row zb_h1(Shape shape, int rank);
Row zb_h2(Shape shape, int rank);
Row zb_v(Shape shape, int rank);
Row dual_pipe_v(Shape shape, int rank);

}  // namespace stretto::detail::pipeline
