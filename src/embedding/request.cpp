#include "embedding/request.h"

#include <algorithm>
#include <limits>

#include "base/text.h"

namespace stretto::detail::embedding {
namespace {

constexpr std::size_t kMaxIds = std::numeric_limits<std::int32_t>::max();

std::string fault_of(const Input& input, const Table& table) {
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

std::string fault_of(const Batch& batch, const Plan& plan) {
  for (std::size_t f = 0; f < batch.inputs.size() && batch.fault.empty(); ++f) {
    const Feature& feature = plan.features().at(f);
    const std::string fault = fault_of(batch.inputs[f], plan.tables()[feature.table]);
    if (!fault.empty()) return cat("feature ", quote(feature.name), " ", fault);
  }
  return batch.fault;
}

}  // namespace

Request::Request(const Plan& plan, int rank, const Batch& batch)
    : plan_(plan), rank_(rank), fault_(fault_of(batch, plan)), answer_words_(plan.ranks()) {
  std::vector<BlockWriter> writers(plan.ranks());
  for (std::size_t f = 0; f < batch.inputs.size() && fault_.empty(); ++f) {
    const auto& [ids, lengths, given_weights, unpooled] = batch.inputs[f];
    const auto weights = given_weights.value_or(std::span<const float>());
    features_.push_back({{ids.begin(), ids.end()},
                         {lengths.begin(), lengths.end()},
                         {weights.begin(), weights.end()},
                         unpooled});
    order_feature(f, writers);
  }
  for (BlockWriter& writer : writers) orders_.push_back(std::move(writer).finish());
}

bool Request::is_of(const Batch& batch) const {
  if (!fault_.empty() || !batch.fault.empty()) return fault_ == fault_of(batch, plan_);
  return std::ranges::equal(features_, batch.inputs, [](const Copy& copy, const Input& input) {
    const auto weights = input.weights.value_or(std::span<const float>());
    return std::ranges::equal(copy.ids, input.ids) &&
           std::ranges::equal(copy.lengths, input.lengths) &&
           std::ranges::equal(std::as_bytes(std::span(copy.weights)), std::as_bytes(weights)) &&
           copy.unpooled == input.unpooled;
  });
}

void Request::order_feature(std::uint32_t feature, std::vector<BlockWriter>& writers) {
  const int t = plan_.features()[feature].table;
  const Table& table = plan_.tables()[t];
  Copy& copy = features_[feature];
  const bool unpooled = copy.unpooled || table.pooling == Pooling::kNone;
  copy.dim = table.dim;
  copy.bags = unpooled ? copy.ids.size() : copy.lengths.size();
  copy.averaged = !unpooled && table.pooling == Pooling::kMean;
  if (copy.bags == 0) return;

  const std::vector<std::uint32_t> ids(copy.ids.begin(), copy.ids.end());
  std::vector<std::uint32_t> lengths(copy.bags, 1);
  if (!unpooled) lengths.assign(copy.lengths.begin(), copy.lengths.end());
  const Order whole = {feature, lengths, ids, copy.weights};
  if (table.sharding == Sharding::kRow && plan_.shards_of(t).size() > 1) {
    return order_by_rows(whole, writers);
  }
  for (const Shard& shard : plan_.shards_of(t)) {
    if (table.sharding != Sharding::kReplicated || shard.rank == rank_)
      add_part(shard, whole, writers);
  }
}

// A shard gets only the bags that have an id in it, so the traffic does not grow with the ranks.
void Request::order_by_rows(const Order& whole, std::vector<BlockWriter>& writers) {
  struct Share {
    std::vector<std::uint32_t> origins;
    std::vector<std::uint32_t> lengths;
    std::vector<std::uint32_t> ids;
    std::vector<float> weights;
  };
  const std::vector<Shard>& shards = plan_.shards_of(plan_.features()[whole.feature].table);
  const auto block = static_cast<std::uint32_t>(shards[0].rows);
  std::vector<Share> shares(shards.size());
  std::size_t i = 0;
  for (std::uint32_t bag = 0; bag < whole.lengths.size(); ++bag) {
    for (const std::size_t end = i + whole.lengths[bag]; i < end; ++i) {
      Share& share = shares[whole.ids[i] / block];
      if (share.origins.empty() || share.origins.back() != bag) {
        share.origins.push_back(bag);
        share.lengths.push_back(0);
      }
      ++share.lengths.back();
      share.ids.push_back(whole.ids[i] % block);
      if (!whole.weights.empty()) share.weights.push_back(whole.weights[i]);
    }
  }
  for (std::size_t s = 0; s < shards.size(); ++s) {
    auto& [origins, lengths, ids, weights] = shares[s];
    if (origins.empty()) continue;
    add_part(shards[s], {whole.feature, lengths, ids, weights}, writers).origins =
        std::move(origins);
  }
}

Request::Part& Request::add_part(const Shard& shard, const Order& order,
                                 std::vector<BlockWriter>& writers) {
  order.write(writers[shard.rank]);
  const std::size_t first_word = answer_words_[shard.rank];
  answer_words_[shard.rank] += padded(order.lengths.size() * shard.columns);
  return features_[order.feature].parts.emplace_back(
      Part{&shard, first_word, order.lengths.size()});
}

std::vector<Block> Request::assemble(const std::vector<Block>& answers, Heap& heap) const {
  const auto is_whole = [](const Copy& copy) {
    return copy.parts.size() == 1 && copy.parts[0].bags == copy.bags;
  };
  std::vector<std::size_t> words;
  words.reserve(features_.size());
  for (const Copy& copy : features_) words.push_back(is_whole(copy) ? 0 : copy.bags * copy.dim);
  std::vector<Block> outputs = allocate_blocks(heap, words);

  for (std::size_t f = 0; f < features_.size(); ++f) {
    const Copy& copy = features_[f];
    Block& output = outputs[f];
    std::fill_n(output.floats(), output.words, 0);
    for (const Part& part : copy.parts) {
      const std::size_t width = part.shard->columns;
      const Block answer = answers[part.shard->rank].slice(part.first_word, part.bags * width);
      if (is_whole(copy)) output = answer;
      for (std::size_t bag = 0; bag < part.bags && !is_whole(copy); ++bag) {
        float* to = output.floats() + part.origin(bag) * copy.dim + part.shard->first_column;
        std::transform(to, to + width, answer.floats() + bag * width, to, std::plus());
      }
    }
    for (std::size_t bag = 0; bag < copy.bags && copy.averaged; ++bag) {
      const float divisor = copy.divisor(bag);
      for (float& value : std::span(output.floats() + bag * copy.dim, copy.dim)) value /= divisor;
    }
  }
  return outputs;
}

std::vector<Block> Request::distribute(std::span<const Gradient> gradients, Heap& heap) const {
  std::vector<Block> blocks = allocate_blocks(heap, answer_words_);
  const auto ranks = static_cast<float>(plan_.ranks());
  for (std::size_t f = 0; f < features_.size(); ++f) {
    const auto [data, row_stride] = gradients[f];
    for (const Part& part : features_[f].parts) {
      const std::size_t width = part.shard->columns;
      float* to = blocks[part.shard->rank].floats() + part.first_word;
      if (data == nullptr) std::fill_n(to, part.bags * width, 0);
      for (std::size_t bag = 0; bag < part.bags && data != nullptr; ++bag, to += width) {
        const float* from = data + part.origin(bag) * row_stride + part.shard->first_column;
        const float scale = 1 / (ranks * features_[f].divisor(part.origin(bag)));
        std::transform(from, from + width, to, [scale](float value) { return value * scale; });
      }
    }
  }
  return blocks;
}

}  // namespace stretto::detail::embedding
