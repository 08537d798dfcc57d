#include "embedding/batch.h"

#include <algorithm>
#include <cstddef>
#include <limits>

#include "base/text.h"

namespace stretto::detail::embedding {
namespace {

constexpr std::size_t kMaxIds = std::numeric_limits<std::int32_t>::max();

std::string error_in_lengths(std::span<const std::int64_t> lengths, std::int64_t ids) {
  __int128_t total = 0;
  for (const std::int64_t length : lengths) {
    if (length < 0) return cat("has the negative length ", length);
    total += length;
  }
  if (total == ids) return {};
  const auto shown = std::min<__int128_t>(total, std::numeric_limits<std::int64_t>::max());
  const bool like_offsets =
      lengths.size() > 1 && lengths[0] == 0 && std::ranges::is_sorted(lengths);
  return cat("has lengths that add up to ", static_cast<std::int64_t>(shown), ", but ", ids, " ids",
             like_offsets ? " (if these are offsets, pass their differences)" : "");
}

std::string error_in_offsets(std::span<const std::int64_t> offsets, bool with_end,
                             std::int64_t ids) {
  if (offsets.empty()) return ids == 0 && !with_end ? "" : "has no offsets";
  if (offsets[0] != 0) return cat("has offsets that start at ", offsets[0], ", not at 0");
  if (const auto fall = std::ranges::is_sorted_until(offsets); fall != offsets.end()) {
    return cat("has the offset ", *fall, " after ", *(fall - 1));
  }
  if (with_end ? offsets.back() != ids : offsets.back() > ids) {
    return cat("has the last offset ", offsets.back(), ", but ", ids, " ids");
  }
  return {};
}

std::string error_in(const FeatureInput& input, const Table& table) {
  if (std::max(input.ids.size(), input.bags.size()) > kMaxIds) {
    return cat("has more than ", kMaxIds, " ids or bags");
  }
  const BagFormat format = input.options.format;
  std::string error = format == BagFormat::kLengths
                          ? error_in_lengths(input.bags, std::ssize(input.ids))
                          : error_in_offsets(input.bags, format == BagFormat::kOffsetsAndEnd,
                                             std::ssize(input.ids));
  if (!error.empty()) return error;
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

}  // namespace

std::vector<std::uint32_t> FeatureInput::bag_lengths() const {
  if (options.format == BagFormat::kLengths) return {bags.begin(), bags.end()};
  std::vector<std::uint32_t> lengths(bags.size());
  for (std::size_t bag = 0; bag < bags.size(); ++bag) {
    lengths[bag] = (bag + 1 < bags.size() ? bags[bag + 1] : std::ssize(ids)) - bags[bag];
  }
  if (options.format == BagFormat::kOffsetsAndEnd) lengths.pop_back();
  return lengths;
}

std::string error_in(const Batch& batch, const ShardingPlan& plan) {
  if (!batch.error.empty()) return batch.error;
  for (const FeatureInput& input : batch.inputs) {
    const Feature& feature = plan.features().at(input.options.feature);
    const std::string error = error_in(input, plan.tables()[feature.table]);
    if (!error.empty()) return cat("feature ", quote(feature.name), " ", error);
  }
  return {};
}

}  // namespace stretto::detail::embedding
