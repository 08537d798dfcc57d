#include "pipeline/build.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <utility>

#include "base/errors.h"
#include "pipeline/patterns.h"
#include "pipeline/search.h"
#include "pipeline/v_scheduler.h"

namespace stretto::detail::pipeline {
namespace {

struct ScheduleKind {
  std::string_view kind;
  // It is null for `auto`, whose rows come from a search.
  std::vector<Row> (*rows)(ScheduleSize);
  int stages_per_rank;
};

template <Row (*kPattern)(ScheduleSize, int rank)>
std::vector<Row> all_rows(ScheduleSize size) {
  return rows_of(kPattern, size);
}

constexpr auto kScheduleKinds = std::to_array<ScheduleKind>({
    {"gpipe", all_rows<gpipe>, 1},
    {"1f1b", all_rows<one_f_one_b>, 1},
    {"interleaved", all_rows<interleaved>, 2},
    {"zb-h1", all_rows<zb_h1>, 1},
    {"zb-h2", all_rows<zb_h2>, 1},
    {"zbv", all_rows<zb_v>, 2},
    {"v-half", v_half, 2},
    {"v-min", v_min, 2},
    {"dualpipev", all_rows<dual_pipe_v>, 2},
    {"auto", nullptr, 1},
});

// Lower case, without dashes and underscores, so that "ZB_H1" matches "zb-h1".
std::string normalised(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name) {
    if (c != '-' && c != '_') letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

const ScheduleKind& find_kind(std::string_view kind) {
  std::string known;
  for (const ScheduleKind& known_kind : kScheduleKinds) {
    if (normalised(known_kind.kind) == normalised(kind)) return known_kind;
    known += cat(known.empty() ? "" : ", ", known_kind.kind);
  }
  reject(quote(kind), " is not a kind of schedule; the kinds are ", known);
}

}  // namespace

std::vector<std::string_view> schedule_kinds() {
  std::vector<std::string_view> kinds(kScheduleKinds.size());
  std::ranges::transform(kScheduleKinds, kinds.begin(), &ScheduleKind::kind);
  return kinds;
}

Schedule build(std::string_view kind, const BuildOptions& options) {
  const ScheduleKind& known_kind = find_kind(kind);
  const std::int64_t stages_per_rank = options.stages_per_rank.value_or(known_kind.stages_per_rank);
  if (known_kind.rows == nullptr) {
    if (stages_per_rank != 1 && stages_per_rank != 2) {
      reject("auto gives each rank 1 or 2 stages, not ", stages_per_rank);
    }
  } else if (stages_per_rank != known_kind.stages_per_rank && known_kind.kind != "interleaved") {
    reject(known_kind.kind, " gives each rank ", known_kind.stages_per_rank,
           known_kind.stages_per_rank == 1 ? " stage" : " stages", ", not ", stages_per_rank);
  }
  // The first check bounds both factors, so that their product in the second cannot overflow.
  check_size(options.ranks, stages_per_rank, options.microbatches);
  check_size(options.ranks, stages_per_rank * options.ranks, options.microbatches);
  const ScheduleSize size = {static_cast<int>(options.ranks),
                             static_cast<int>(options.microbatches),
                             static_cast<int>(stages_per_rank)};
  options.costs.check(size.ranks * size.stages_per_rank);
  if (options.memory && !(*options.memory >= 1)) {
    reject("the memory limit must be at least 1, for one microbatch, not ", *options.memory);
  }
  if (known_kind.rows == nullptr) {
    const double memory = options.memory.value_or(size.ranks * size.stages_per_rank);
    if (size.stages_per_rank == 2)
      return search_v(size, options.costs, memory, options.step_barrier);
    return search(size, options.costs, memory, options.step_barrier);
  }

  Schedule schedule(known_kind.rows(size));
  if (options.memory) {
    const double peak = std::ranges::max(simulate(schedule, options.costs).peak_memory);
    if (peak > *options.memory + kMemorySlack) {
      reject(known_kind.kind, " needs a memory of ", peak, ", but the limit is ", *options.memory,
             "; auto keeps to any limit");
    }
  }
  return schedule;
}

}  // namespace stretto::detail::pipeline
