#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "pipeline/schedule.h"
#include "pipeline/simulate.h"

namespace stretto::detail::pipeline {

struct BuildOptions {
  std::int64_t ranks = 0;
  std::int64_t microbatches = 0;
  std::optional<std::int64_t> stages_per_rank = {};  // Only `interleaved` has a choice.
  Costs costs = {};
  // The most that a rank may hold. For `auto` the default is the number of ranks, as 1F1B needs.
  std::optional<double> memory = {};
  // Whether all ranks start a step together. `auto` then shortens the makespan, not the bubble.
  bool step_barrier = false;
};

STRETTO_API std::vector<std::string_view> schedule_kinds();

// Throws kInvalidArgument for an unknown kind, or a request that it cannot meet.
STRETTO_API Schedule build(std::string_view kind, const BuildOptions& options);

}  // namespace stretto::detail::pipeline
