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

namespace stretto::detail::embedding {

Shards::Shards(const ShardingPlan& plan, int rank, float epsilon)
    : plan_(plan), rank_(rank), epsilon_(epsilon) {
  std::vector<Shard> held(plan.tables().size());
  double bytes = 0;
  for (int t = 0; t < std::ssize(held); ++t) {
    if (const Shard* shard = plan.shard_on(t, rank)) held[t] = *shard;
    bytes += static_cast<double>(sizeof(float) *
                                 (held[t].rows * held[t].columns + plan.state_count(held[t])));
  }
  // The kernel would grant too large a mapping, and kill the process later when it is used.
  if (bytes > static_cast<double>(obtainable_bytes())) {
    throw_system_error(cat("allocate ", std::llround(bytes / kMiB), " MiB for this rank's tables"),
                       ENOMEM);
  }
  for (const Shard& shard : held) {
    weights_.push_back(allocate_table(shard.rows * shard.columns));
    states_.push_back(allocate_table(plan.state_count(shard)));
    zeros_.resize(std::max<std::size_t>(zeros_.size(), shard.columns));
  }
}

void Shards::randomise(int table, std::uint64_t seed) {
  if (weights_[table].words == 0) return;
  const Table& whole = plan_.tables()[table];
  const Shard shard = own_shard(table);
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

auto Shards::parse_requests(const std::vector<WordBuffer>& requests,
                            std::vector<std::size_t>& words) const
    -> std::vector<std::vector<ReceivedRequest>> {
  std::vector<std::vector<ReceivedRequest>> by_table(plan_.tables().size());
  words.assign(requests.size(), 0);
  for (int requester = 0; requester < std::ssize(requests); ++requester) {
    for (WordReader reader(requests[requester]); !reader.at_end();) {
      const LookupRequest request = LookupRequest::read(reader);
      const int table = plan_.features()[request.feature].table;
      by_table[table].push_back({request, requester, words[requester]});
      words[requester] += padded(request.lengths.size() * own_shard(table).columns);
    }
  }
  return by_table;
}

std::vector<WordBuffer> Shards::look_up(const std::vector<WordBuffer>& requests, Heap& heap) const {
  std::vector<std::size_t> words;
  const auto by_table = parse_requests(requests, words);
  std::vector<WordBuffer> results = allocate_buffers(heap, words);
  std::vector<const float*> rows;
  for (int t = 0; t < std::ssize(by_table); ++t) {
    for (const auto& [request, requester, first_word] : by_table[t]) {
      const std::size_t width = own_shard(t).columns;
      const float* table = weights_[t].floats();
      rows.resize(request.ids.size());
      std::ranges::transform(request.ids, rows.begin(),
                             [&](std::size_t id) { return table + id * width; });
      kernels_.sum({request.lengths, rows,
                    request.weights.empty() ? nullptr : request.weights.data(), width},
                   results[requester].floats() + first_word);
    }
  }
  return results;
}

bool Shards::needs_grad_sync(int table) const {
  const auto sharding = plan_.tables()[table].sharding;
  return plan_.shards_of(table).size() > 1 &&
         (sharding == Sharding::kReplicated ||
          (sharding == Sharding::kColumn && plan_.rule() == Rule::kRowwiseAdagrad));
}

bool Shards::needs_grad_sync() const {
  for (int t = 0; t < std::ssize(weights_); ++t) {
    if (needs_grad_sync(t)) return true;
  }
  return false;
}

std::vector<WordBuffer> Shards::update(const std::vector<WordBuffer>& requests,
                                       const std::vector<WordBuffer>& gradients,
                                       PendingUpdate& pending) {
  std::vector<std::size_t> words;
  const auto by_table = parse_requests(requests, words);
  std::vector<WordWriter> writers(requests.size());
  for (int t = 0; t < std::ssize(by_table); ++t) {
    if (weights_[t].words == 0) continue;
    const std::size_t width = own_shard(t).columns;
    SparseGradient gradient(own_shard(t).rows, width);
    for (const auto& [request, requester, first_word] : by_table[t]) {
      const bool sent = gradients[requester].words > 0;
      const float* row = sent ? gradients[requester].floats() + first_word : zeros_.data();
      std::size_t i = 0;
      for (const std::uint32_t length : request.lengths) {
        for (const std::size_t end = i + length; i < end; ++i) {
          gradient.add(request.ids[i], row,
                       request.weights.empty() || !sent ? 1 : request.weights[i]);
        }
        if (sent) row += width;
      }
    }
    gradient.group();
    if (needs_grad_sync(t)) {
      write_sync_data(t, gradient, writers);
      pending.by_table.emplace(t, std::move(gradient));
    } else {
      apply(t, gradient, pending.learning_rate, nullptr);
    }
  }
  std::vector<WordBuffer> sync_data;
  sync_data.reserve(writers.size());
  for (WordWriter& writer : writers) sync_data.push_back(std::move(writer).finish());
  return sync_data;
}

void Shards::write_sync_data(int table, const SparseGradient& gradient,
                             std::vector<WordWriter>& writers) const {
  const bool replicated = plan_.tables()[table].sharding == Sharding::kReplicated;
  std::vector<float> numbers(gradient.ids().size() * (replicated ? own_shard(table).columns : 1));
  if (replicated) {
    kernels_.sum(gradient.sums(), numbers.data());
  } else {
    kernels_.square(gradient.sums(), numbers.data());
  }
  for (const Shard& shard : plan_.shards_of(table)) {
    WordWriter& writer = writers[shard.rank];
    if (replicated) {
      writer.append(gradient.ids().size());
      writer.append(std::span(gradient.ids()));
    }
    writer.append(std::span<const float>(numbers));
  }
}

void Shards::finish_update(const PendingUpdate& pending, const std::vector<WordBuffer>& sync_data) {
  std::vector<WordReader> readers(sync_data.begin(), sync_data.end());
  for (const auto& [table, gradient] : pending.by_table) {
    const Table& whole = plan_.tables()[table];
    if (whole.sharding == Sharding::kReplicated) {
      SparseGradient total(whole.rows, whole.dim);
      for (WordReader& reader : readers) {
        for (const std::uint32_t id : reader.take<std::uint32_t>(reader.take_number())) {
          total.add(id, reader.take<float>(whole.dim).data(), 1);
        }
      }
      total.group();
      apply(table, total, pending.learning_rate, nullptr);
      continue;
    }
    // All column shards got the same ids, so their sums of squares are for the same rows.
    std::vector<float> squares(gradient.ids().size());
    for (const Shard& shard : plan_.shards_of(table)) {
      const auto part = readers[shard.rank].take<float>(squares.size());
      std::ranges::transform(squares, part, squares.begin(), std::plus());
    }
    for (float& square : squares) square /= static_cast<float>(whole.dim);
    apply(table, gradient, pending.learning_rate, squares.data());
  }
}

void Shards::apply(int table, const SparseGradient& gradient, float learning_rate,
                   const float* mean_squares) {
  kernels_.update(gradient.sums(), {plan_.rule(), learning_rate, epsilon_, weights_[table].floats(),
                                    states_[table].floats(), gradient.ids().data(), mean_squares});
}

}  // namespace stretto::detail::embedding
