#include "pipeline/build.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/errors.h"
#include "pipeline/patterns.h"
#include "pipeline/search.h"

namespace stretto::detail::pipeline {
namespace {

struct Builder {
  std::string_view kind;
  Row (*row)(Shape, int rank);
  int stages_per_rank;
};

constexpr auto kBuilders = std::to_array<Builder>({
    {"gpipe", gpipe, 1},
    {"1f1b", one_f_one_b, 1},
    {"interleaved", interleaved, 2},
    {"zb-h1", zb_h1, 1},
    {"zb-h2", zb_h2, 1},
    {"zbv", zb_v, 2},
    {"dualpipev", dual_pipe_v, 2},
    {"auto", nullptr, 1},
});

std::string letters_of(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name) {
    if (c != '-' && c != '_') letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

const Builder& builder_of(std::string_view kind) {
  std::string known;
  for (const Builder& builder : kBuilders) {
    if (letters_of(builder.kind) == letters_of(kind)) return builder;
    known += cat(known.empty() ? "" : ", ", builder.kind);
  }
  reject(quote(kind), " is not a kind of schedule; the kinds are ", known);
}

}  // namespace

std::vector<std::string_view> schedule_kinds() {
  std::vector<std::string_view> kinds(kBuilders.size());
  std::ranges::transform(kBuilders, kinds.begin(), &Builder::kind);
  return kinds;
}

Schedule build(std::string_view kind, const Request& request) {
  const Builder& builder = builder_of(kind);
  const std::int64_t each = request.stages_per_rank.value_or(builder.stages_per_rank);
  if (each != builder.stages_per_rank && builder.row != interleaved) {
    reject(builder.kind, " gives each rank ", builder.stages_per_rank,
           builder.stages_per_rank == 1 ? " stage" : " stages", ", not ", each);
  }
  check_size(request.ranks, each, request.microbatches);
  check_size(request.ranks, each * request.ranks, request.microbatches);
  const Shape shape = {static_cast<int>(request.ranks), static_cast<int>(request.microbatches),
                       static_cast<int>(each)};
  request.costs.check(shape.ranks * shape.stages_per_rank);
  if (request.memory && !(*request.memory >= 1)) {
    reject("the memory limit must be at least 1, for one microbatch, not ", *request.memory);
  }
  if (builder.row == nullptr) {
    return search(shape, request.costs, request.memory.value_or(shape.ranks), request.in_step);
  }

  std::vector<Row> rows(shape.ranks);
  for (int rank = 0; rank < shape.ranks; ++rank) rows[rank] = builder.row(shape, rank);
  Schedule schedule(std::move(rows));
  if (request.memory) {
    const double peak = std::ranges::max(simulate(schedule, request.costs).peak_memory);
    if (peak > *request.memory + kMemorySlack) {
      reject(builder.kind, " needs a memory of ", peak, ", but the limit is ", *request.memory,
             "; auto keeps to any limit");
    }
  }
  return schedule;
}

}  // namespace stretto::detail::pipeline
