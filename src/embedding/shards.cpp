#include "embedding/shards.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstddef>
#include <functional>
#include <span>
#include <utility>

#include "base/errors.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "embedding/fork_join.h"

namespace stretto::detail::embedding {

Shards::Shards(const ShardingPlan& plan, int rank)
    : plan_(plan), shards_(plan.tables().size()), update_counts_(allocate_table(shards_.size())) {
  double bytes = 0;
  for (int t = 0; t < std::ssize(shards_); ++t) {
    if (const Shard* shard = plan.shard_on(t, rank)) shards_[t] = *shard;
    bytes += static_cast<double>(
        sizeof(float) * (shards_[t].rows * shards_[t].columns + plan.state_count(shards_[t])));
  }
  // The kernel would grant too large a mapping, and kill the process later when it is used.
  if (bytes > static_cast<double>(obtainable_bytes())) {
    throw_system_error(cat("allocate ", std::llround(bytes / kMiB), " MiB for this rank's tables"),
                       ENOMEM);
  }
  for (const Shard& shard : shards_) {
    weights_.push_back(allocate_table(shard.rows * shard.columns));
    states_.push_back(allocate_table(plan.state_count(shard)));
  }
}

void Shards::randomise(int table, std::uint64_t seed) {
  if (weights_[table].words == 0) return;
  const Table& whole = plan_.tables()[table];
  const Shard shard = shards_[table];
  // This factor scales a random int32 to the range of the values.
  const auto unit =
      static_cast<float>(std::ldexp(1 / std::sqrt(static_cast<double>(whole.rows)), -31));
  float* next = weights_[table].floats();
  for (std::int64_t row = shard.first_row; row < shard.first_row + shard.rows; ++row) {
    const std::uint64_t first = mix64(seed + row) + shard.first_column;
    for (std::int64_t column = 0; column < shard.columns; ++column) {
      *next++ = unit * static_cast<float>(static_cast<std::int32_t>(mix64(first + column)));
    }
  }
}

std::vector<WordBuffer> Shards::look_up(const std::vector<WordBuffer>& requests, Heap& heap,
                                        int threads) const {
  struct ReceivedRequest {
    LookupRequest request;
    std::size_t requester;
    std::size_t first_word;
  };
  std::vector<ReceivedRequest> received;
  std::vector<std::size_t> words(requests.size());
  for (std::size_t requester = 0; requester < requests.size(); ++requester) {
    for (WordReader reader(requests[requester]); !reader.at_end();) {
      const LookupRequest request = LookupRequest::read(reader);
      received.push_back({request, requester, words[requester]});
      words[requester] += padded(request.lengths.size() * shards_[request.table].columns);
    }
  }
  // The ranks ask for many of the same rows, which stay cached if a table's requests are together.
  std::ranges::stable_sort(received, {}, [](const ReceivedRequest& r) { return r.request.table; });

  std::vector<WordBuffer> results = allocate_buffers(heap, words);
  ForkJoin jobs;
  for (const ReceivedRequest& each : received) {
    const LookupRequest& request = each.request;
    const std::size_t width = shards_[request.table].columns;
    const float* const table = weights_[request.table].floats();
    float* const out = results[each.requester].floats() + each.first_word;
    jobs.add_sums(request.lengths, width, [&, width, table, out](const SumRange& range) {
      std::vector<const float*> rows(range.rows);
      std::ranges::transform(request.ids.subspan(range.first_row, range.rows), rows.begin(),
                             [&](std::size_t id) { return table + id * width; });
      const float* weights =
          request.weights.empty() ? nullptr : request.weights.data() + range.first_row;
      kernels_.sum({request.lengths.subspan(range.first_sum, range.sums), rows, weights, width},
                   out + range.first_sum * width);
    });
  }
  jobs.run(threads);
  return results;
}

// The caller adds the ids.
RowUpdate Shards::update_of(int table, const UpdateSettings& settings) const {
  RowUpdate update = {.rule = plan_.rule(),
                      .learning_rate = static_cast<float>(settings.learning_rate),
                      .epsilon = static_cast<float>(settings.epsilon),
                      .table = weights_[table].floats(),
                      .squares = states_[table].floats(),
                      .weight_decay = static_cast<float>(settings.weight_decay)};
  if (plan_.rule() != Rule::kAdam) return update;
  const double count = update_counts_.floats()[table];
  const double correction =
      std::sqrt(1 - std::pow(settings.beta2, count)) / (1 - std::pow(settings.beta1, count));
  update.learning_rate = static_cast<float>(settings.learning_rate * correction);
  update.means = states_[table].floats();
  update.squares = update.means + weights_[table].words;
  update.mean_rate = static_cast<float>(1 - settings.beta1);
  update.square_rate = static_cast<float>(1 - settings.beta2);
  return update;
}

std::vector<WordBuffer> Shards::write_squares(const TableGradients& gradients,
                                              std::span<const UpdateSettings> settings,
                                              int threads) const {
  std::vector<std::vector<float>> squares(gradients.size());
  ForkJoin jobs;
  for (int table = 0; table < std::ssize(gradients); ++table) {
    const std::optional<SparseGradient>& gradient = gradients[table];
    if (!gradient || !plan_.shares_squares(table)) continue;
    squares[table].resize(gradient->ids().size());
    const auto square = [&, table, &terms = *gradient](const SumRange& range) {
      RowUpdate update = update_of(table, settings[table]);
      update.ids = &terms.ids()[range.first_sum];
      kernels_.square(range.of(terms.sums()), update, &squares[table][range.first_sum]);
    };
    jobs.add_sums(gradient->sums().lengths, gradient->width(), square);
  }
  jobs.run(threads);
  std::vector<WordWriter> writers(plan_.ranks());
  for (int table = 0; table < std::ssize(gradients); ++table) {
    for (const Shard& shard : plan_.shards_of(table)) {
      writers[shard.rank].append(std::span<const float>(squares[table]));
    }
  }
  return finish_all(std::move(writers));
}

// All column shards got the same ids, so their sums of squares are for the same rows.
std::vector<float> Shards::read_mean_squares(int table, std::size_t rows,
                                             std::vector<WordReader>& readers) const {
  std::vector<float> squares(rows);
  for (const Shard& shard : plan_.shards_of(table)) {
    const auto part = readers[shard.rank].take<float>(rows);
    std::ranges::transform(squares, part, squares.begin(), std::plus());
  }
  for (float& square : squares) square /= static_cast<float>(plan_.tables()[table].dim);
  return squares;
}

void Shards::update(const TableGradients& gradients, std::span<const UpdateSettings> settings,
                    const std::vector<WordBuffer>& squares, int threads) {
  std::vector<WordReader> readers(squares.begin(), squares.end());
  std::vector<std::vector<float>> mean_squares(gradients.size());
  ForkJoin jobs;
  for (int table = 0; table < std::ssize(gradients); ++table) {
    const std::optional<SparseGradient>& gradient = gradients[table];
    if (!gradient) continue;
    update_counts_.floats()[table] += 1;
    if (plan_.shares_squares(table)) {
      mean_squares[table] = read_mean_squares(table, gradient->ids().size(), readers);
    }
    const auto apply = [&, table, &terms = *gradient](const SumRange& range) {
      RowUpdate update = update_of(table, settings[table]);
      update.ids = &terms.ids()[range.first_sum];
      if (plan_.shares_squares(table)) update.mean_squares = &mean_squares[table][range.first_sum];
      kernels_.update(range.of(terms.sums()), update);
    };
    jobs.add_sums(gradient->sums().lengths, gradient->width(), apply);
  }
  jobs.run(threads);
}

}  // namespace stretto::detail::embedding
