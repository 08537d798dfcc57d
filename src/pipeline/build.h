#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "pipeline/schedule.h"
#include "pipeline/simulate.h"
#include "stretto/export.h"

namespace stretto::detail::pipeline {

struct BuildOptions {
  std::int64_t ranks = 0;
  std::int64_t microbatches = 0;
  std::optional<std::int64_t> stages_per_rank = {};  // Only `interleaved` and `auto` have a choice.
  Costs costs = {};
  // The most activation memory that a rank may hold, in the unit that `Costs` defines. For `auto`
  // the default is the number of stages, which is what 1F1B needs.
  std::optional<double> memory = {};
  // True if all ranks start each step together. `auto` then minimises the makespan instead of the
  // bubble rate.
  bool step_barrier = false;
};

STRETTO_API std::vector<std::string_view> schedule_kinds();

// Throws kInvalidArgument for an unknown kind, or for options that this kind cannot meet.
STRETTO_API Schedule build(std::string_view kind, const BuildOptions& options);

}  // namespace stretto::detail::pipeline
