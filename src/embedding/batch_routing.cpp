#include "embedding/batch_routing.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "embedding/fork_join.h"

namespace stretto::detail::embedding {
namespace {

void remove_from_bags(std::uint32_t padding_row, std::vector<std::uint32_t>& lengths,
                      std::vector<std::uint32_t>& ids, std::vector<float>& weights) {
  std::size_t kept = 0;
  std::size_t i = 0;
  for (std::uint32_t& length : lengths) {
    const std::size_t first = kept;
    for (const std::size_t end = i + length; i < end; ++i) {
      if (ids[i] == padding_row) continue;
      if (!weights.empty()) weights[kept] = weights[i];
      ids[kept++] = ids[i];
    }
    length = kept - first;
  }
  ids.resize(kept);
  if (!weights.empty()) weights.resize(kept);
}

bool has_one_full_part(const BatchRouting::Output& output) {
  return output.parts.size() == 1 && output.parts[0].bags == output.lengths.size();
}

void add_up_parts(const BatchRouting::Output& output, const std::vector<WordBuffer>& results,
                  const WordBuffer& sum, std::size_t dim) {
  std::fill_n(sum.floats(), sum.words, 0);
  for (const BatchRouting::Part& part : output.parts) {
    const std::size_t width = part.shard->columns;
    const float* const result = results[part.shard->rank].floats() + part.result_word;
    for (std::size_t bag = 0; bag < part.bags; ++bag) {
      float* const to = sum.floats() + part.bag_index(bag) * dim + part.shard->first_column;
      std::transform(to, to + width, result + bag * width, to, std::plus());
    }
  }
}

void divide_by_lengths(const BatchRouting::Output& output, const WordBuffer& sum, std::size_t dim) {
  for (std::size_t bag = 0; bag < output.lengths.size(); ++bag) {
    const float divisor = output.divisor(bag);
    for (float& value : std::span(sum.floats() + bag * dim, dim)) value /= divisor;
  }
}

}  // namespace

BatchRouting::BatchRouting(const ShardingPlan& plan, int rank, const Batch& batch)
    : plan_(plan), rank_(rank), error_(error_in(batch, plan)), result_words_(plan.ranks()) {
  std::vector<WordWriter> writers(plan.ranks());
  if (error_.empty()) {
    for (const FeatureInput& input : batch.inputs) route(input, writers);
  }
  requests_ = finish_all(std::move(writers));
}

LookupRequest BatchRouting::request_of(const Part& part) const {
  const WordBuffer& all = requests_[part.shard->rank];
  WordReader reader(all.slice(part.request_word, all.words - part.request_word));
  return LookupRequest::read(reader);
}

void BatchRouting::route(const FeatureInput& input, std::vector<WordWriter>& writers) {
  const int table = plan_.features()[input.options.feature].table;
  const auto padding_row = static_cast<std::uint32_t>(input.options.padding_row.value_or(kNoRow));
  Output& output = outputs_.emplace_back(Output{table, input.options.pooling == Pooling::kMean});
  std::vector<std::uint32_t> ids(input.ids.begin(), input.ids.end());
  std::vector<float> weights;
  if (input.weights) weights.assign(input.weights->begin(), input.weights->end());
  if (input.options.pooling == Pooling::kNone) {
    output.lengths.assign(ids.size(), 1);
  } else {
    output.lengths = input.bag_lengths();
    if (padding_row != kNoRow) remove_from_bags(padding_row, output.lengths, ids, weights);
  }
  if (output.lengths.empty()) return;

  const LookupRequest whole = {static_cast<std::uint32_t>(table), padding_row, output.lengths, ids,
                               weights};
  if (plan_.tables()[table].sharding == Sharding::kRow && plan_.shards_of(table).size() > 1) {
    route_by_rows(whole, writers);
    return;
  }
  for (const Shard& shard : plan_.shards_of(table)) {
    if (!plan_.has_replicas(table) || shard.rank == rank_) add_part(shard, whole, writers);
  }
}

// A shard gets only the bags that have an id in it, so the traffic does not grow with the ranks.
void BatchRouting::route_by_rows(const LookupRequest& whole, std::vector<WordWriter>& writers) {
  struct ShardInput {
    std::vector<std::uint32_t> bag_indices;
    std::vector<std::uint32_t> lengths;
    std::vector<std::uint32_t> ids;
    std::vector<float> weights;
  };
  const std::vector<Shard>& shards = plan_.shards_of(static_cast<int>(whole.table));
  const auto rows_per_shard = static_cast<std::uint32_t>(shards[0].rows);
  std::vector<ShardInput> shard_inputs(shards.size());
  std::size_t i = 0;
  for (std::uint32_t bag = 0; bag < whole.lengths.size(); ++bag) {
    for (const std::size_t end = i + whole.lengths[bag]; i < end; ++i) {
      ShardInput& shard_input = shard_inputs[whole.ids[i] / rows_per_shard];
      if (shard_input.bag_indices.empty() || shard_input.bag_indices.back() != bag) {
        shard_input.bag_indices.push_back(bag);
        shard_input.lengths.push_back(0);
      }
      ++shard_input.lengths.back();
      shard_input.ids.push_back(whole.ids[i] % rows_per_shard);
      if (!whole.weights.empty()) shard_input.weights.push_back(whole.weights[i]);
    }
  }
  for (std::size_t s = 0; s < shards.size(); ++s) {
    auto& [bag_indices, lengths, ids, weights] = shard_inputs[s];
    if (bag_indices.empty()) continue;
    Part& part =
        add_part(shards[s], {whole.table, whole.padding_row, lengths, ids, weights}, writers);
    part.bag_indices = std::move(bag_indices);
  }
}

BatchRouting::Part& BatchRouting::add_part(const Shard& shard, const LookupRequest& request,
                                           std::vector<WordWriter>& writers) {
  Part part = {&shard, writers[shard.rank].words(), result_words_[shard.rank],
               request.lengths.size()};
  request.write(writers[shard.rank]);
  result_words_[shard.rank] += padded(part.bags * shard.columns);
  return outputs_.back().parts.emplace_back(std::move(part));
}

std::vector<WordBuffer> BatchRouting::assemble(const std::vector<WordBuffer>& results, Heap& heap,
                                               int threads) const {
  std::vector<std::size_t> words;
  words.reserve(outputs_.size());
  for (const Output& output : outputs_) {
    words.push_back(has_one_full_part(output) ? 0 : output.lengths.size() * dim_of(output));
  }
  std::vector<WordBuffer> sums = allocate_buffers(heap, words);

  ForkJoin jobs;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const Output& output = outputs_[i];
    const std::size_t dim = dim_of(output);
    if (has_one_full_part(output)) {
      const Part& part = output.parts[0];
      sums[i] = results[part.shard->rank].slice(part.result_word, part.bags * dim);
      if (!output.is_mean) continue;
    }
    jobs.add(sums[i].words, [&results, &output, &sum = sums[i], dim] {
      if (!has_one_full_part(output)) add_up_parts(output, results, sum, dim);
      if (output.is_mean) divide_by_lengths(output, sum, dim);
    });
  }
  jobs.run(threads);
  return sums;
}

}  // namespace stretto::detail::embedding
