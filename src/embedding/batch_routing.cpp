#include "embedding/batch_routing.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "base/text.h"

namespace stretto::detail::embedding {
namespace {

constexpr std::size_t kMaxIds = std::numeric_limits<std::int32_t>::max();

std::string error_in(const FeatureInput& input, const Table& table) {
  if (std::max(input.ids.size(), input.lengths.size()) > kMaxIds) {
    return cat("has more than ", kMaxIds, " ids or bags");
  }
  __int128_t total = 0;
  for (const std::int64_t length : input.lengths) {
    if (length < 0) return cat("has the negative length ", length);
    total += length;
  }
  if (total != input.ids.size()) {
    const auto shown = std::min<__int128_t>(total, std::numeric_limits<std::int64_t>::max());
    return cat("has lengths that add up to ", static_cast<std::int64_t>(shown), ", but ",
               input.ids.size(), " ids");
  }
  if (input.weights && input.weights->size() != input.ids.size()) {
    return cat("has ", input.weights->size(), " weights, but ", input.ids.size(), " ids");
  }
  for (const std::int64_t id : input.ids) {
    if (id < 0 || id >= table.rows) {
      return cat("has the id ", id, ", but table ", quote(table.name), " has rows 0 to ",
                 table.rows - 1);
    }
  }
  return {};
}

std::string error_in(const Batch& batch, const ShardingPlan& plan) {
  for (std::size_t f = 0; f < batch.inputs.size() && batch.error.empty(); ++f) {
    const Feature& feature = plan.features().at(f);
    const std::string error = error_in(batch.inputs[f], plan.tables()[feature.table]);
    if (!error.empty()) return cat("feature ", quote(feature.name), " ", error);
  }
  return batch.error;
}

}  // namespace

BatchRouting::BatchRouting(const ShardingPlan& plan, int rank, const Batch& batch)
    : plan_(plan), rank_(rank), error_(error_in(batch, plan)), result_words_(plan.ranks()) {
  std::vector<WordWriter> writers(plan.ranks());
  for (std::size_t f = 0; f < batch.inputs.size() && error_.empty(); ++f) {
    const auto& [ids, lengths, given_weights, unpooled] = batch.inputs[f];
    const auto weights = given_weights.value_or(std::span<const float>());
    features_.push_back({{ids.begin(), ids.end()},
                         {lengths.begin(), lengths.end()},
                         {weights.begin(), weights.end()},
                         unpooled});
    route_feature(f, writers);
  }
  for (WordWriter& writer : writers) requests_.push_back(std::move(writer).finish());
}

bool BatchRouting::matches(const Batch& batch) const {
  if (!error_.empty() || !batch.error.empty()) return error_ == error_in(batch, plan_);
  return std::ranges::equal(features_, batch.inputs,
                            [](const FeatureRouting& routing, const FeatureInput& input) {
                              const auto weights = input.weights.value_or(std::span<const float>());
                              return std::ranges::equal(routing.ids, input.ids) &&
                                     std::ranges::equal(routing.lengths, input.lengths) &&
                                     std::ranges::equal(std::as_bytes(std::span(routing.weights)),
                                                        std::as_bytes(weights)) &&
                                     routing.unpooled == input.unpooled;
                            });
}

void BatchRouting::route_feature(std::uint32_t feature, std::vector<WordWriter>& writers) {
  const int t = plan_.features()[feature].table;
  const Table& table = plan_.tables()[t];
  FeatureRouting& routing = features_[feature];
  const bool unpooled = routing.unpooled || table.pooling == Pooling::kNone;
  routing.dim = table.dim;
  routing.bags = unpooled ? routing.ids.size() : routing.lengths.size();
  routing.averaged = !unpooled && table.pooling == Pooling::kMean;
  if (routing.bags == 0) return;

  const std::vector<std::uint32_t> ids(routing.ids.begin(), routing.ids.end());
  std::vector<std::uint32_t> lengths(routing.bags, 1);
  if (!unpooled) lengths.assign(routing.lengths.begin(), routing.lengths.end());
  const LookupRequest whole = {feature, lengths, ids, routing.weights};
  if (table.sharding == Sharding::kRow && plan_.shards_of(t).size() > 1) {
    route_by_rows(whole, writers);
    return;
  }
  for (const Shard& shard : plan_.shards_of(t)) {
    if (table.sharding != Sharding::kReplicated || shard.rank == rank_)
      add_part(shard, whole, writers);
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
  const std::vector<Shard>& shards = plan_.shards_of(plan_.features()[whole.feature].table);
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
    Part& part = add_part(shards[s], {whole.feature, lengths, ids, weights}, writers);
    part.bag_indices = std::move(bag_indices);
  }
}

BatchRouting::Part& BatchRouting::add_part(const Shard& shard, const LookupRequest& request,
                                           std::vector<WordWriter>& writers) {
  request.write(writers[shard.rank]);
  const std::size_t first_word = result_words_[shard.rank];
  result_words_[shard.rank] += padded(request.lengths.size() * shard.columns);
  return features_[request.feature].parts.emplace_back(
      Part{&shard, first_word, request.lengths.size()});
}

std::vector<WordBuffer> BatchRouting::assemble(const std::vector<WordBuffer>& results,
                                               Heap& heap) const {
  const auto has_one_full_part = [](const FeatureRouting& routing) {
    return routing.parts.size() == 1 && routing.parts[0].bags == routing.bags;
  };
  std::vector<std::size_t> words;
  words.reserve(features_.size());
  for (const FeatureRouting& routing : features_)
    words.push_back(has_one_full_part(routing) ? 0 : routing.bags * routing.dim);
  std::vector<WordBuffer> outputs = allocate_buffers(heap, words);

  for (std::size_t f = 0; f < features_.size(); ++f) {
    const FeatureRouting& routing = features_[f];
    WordBuffer& output = outputs[f];
    std::fill_n(output.floats(), output.words, 0);
    for (const Part& part : routing.parts) {
      const std::size_t width = part.shard->columns;
      const WordBuffer result = results[part.shard->rank].slice(part.first_word, part.bags * width);
      if (has_one_full_part(routing)) {
        output = result;
        continue;
      }
      for (std::size_t bag = 0; bag < part.bags; ++bag) {
        float* to = output.floats() + part.bag_index(bag) * routing.dim + part.shard->first_column;
        std::transform(to, to + width, result.floats() + bag * width, to, std::plus());
      }
    }
    if (!routing.averaged) continue;
    for (std::size_t bag = 0; bag < routing.bags; ++bag) {
      const float divisor = routing.divisor(bag);
      for (float& value : std::span(output.floats() + bag * routing.dim, routing.dim))
        value /= divisor;
    }
  }
  return outputs;
}

std::vector<WordBuffer> BatchRouting::distribute(std::span<const Gradient> gradients,
                                                 Heap& heap) const {
  std::vector<WordBuffer> buffers = allocate_buffers(heap, result_words_);
  const auto ranks = static_cast<float>(plan_.ranks());
  for (std::size_t f = 0; f < features_.size(); ++f) {
    const auto [data, row_stride] = gradients[f];
    for (const Part& part : features_[f].parts) {
      const std::size_t width = part.shard->columns;
      float* to = buffers[part.shard->rank].floats() + part.first_word;
      if (data == nullptr) {
        std::fill_n(to, part.bags * width, 0);
        continue;
      }
      for (std::size_t bag = 0; bag < part.bags; ++bag, to += width) {
        const float* from = data + part.bag_index(bag) * row_stride + part.shard->first_column;
        const float scale = 1 / (ranks * features_[f].divisor(part.bag_index(bag)));
        std::transform(from, from + width, to, [scale](float value) { return value * scale; });
      }
    }
  }
  return buffers;
}

}  // namespace stretto::detail::embedding
