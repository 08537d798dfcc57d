#include "pipeline/build.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <utility>

#include "base/errors.h"
#include "pipeline/patterns.h"
#include "pipeline/search.h"

namespace stretto::detail::pipeline {
namespace {

struct ScheduleKind {
  std::string_view kind;
  // Builds one rank's row. It is null for `auto`, whose rows come from a search.
  Row (*row)(ScheduleSize, int rank);
  int stages_per_rank;
};

constexpr auto kScheduleKinds = std::to_array<ScheduleKind>({
    {"gpipe", gpipe, 1},
    {"1f1b", one_f_one_b, 1},
    {"interleaved", interleaved, 2},
    {"zb-h1", zb_h1, 1},
    {"zb-h2", zb_h2, 1},
    {"zbv", zb_v, 2},
    {"dualpipev", dual_pipe_v, 2},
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
  if (stages_per_rank != known_kind.stages_per_rank && known_kind.row != interleaved) {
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
  if (known_kind.row == nullptr) {
    return search(size, options.costs, options.memory.value_or(size.ranks), options.step_barrier);
  }

  std::vector<Row> rows(size.ranks);
  for (int rank = 0; rank < size.ranks; ++rank) rows[rank] = known_kind.row(size, rank);
  Schedule schedule(std::move(rows));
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
