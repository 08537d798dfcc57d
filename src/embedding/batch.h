#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "embedding/sharding_plan.h"

namespace stretto::detail::embedding {

enum class Pooling : std::uint8_t { kSum, kMean, kNone };

// How a feature's ids are divided into bags. The last two are those of nn.EmbeddingBag, without
// and with `include_last_offset`.
enum class BagFormat : std::uint8_t { kLengths, kOffsets, kOffsetsAndEnd };

struct LookupOptions {
  int feature = 0;
  Pooling pooling = Pooling::kSum;
  BagFormat format = BagFormat::kLengths;
  // As PyTorch's `padding_idx`: this row is left out of bags, and it never gets a gradient.
  std::optional<std::int64_t> padding_row = {};

  bool operator==(const LookupOptions&) const = default;
};

// One lookup of this rank's batch, in the caller's memory.
struct FeatureInput {
  LookupOptions options;
  std::span<const std::int64_t> ids;
  std::span<const std::int64_t> bags;  // Their lengths or their offsets.
  std::optional<std::span<const float>> weights = {};

  // It may be called only on valid input.
  std::vector<std::uint32_t> bag_lengths() const;
};

struct Batch {
  std::vector<FeatureInput> inputs;  // A feature may appear any number of times.
  std::string error = {};            // What the caller has found wrong with the batch, if anything.
};

// Says what is wrong with the batch. The text is empty if the batch is valid.
std::string error_in(const Batch& batch, const ShardingPlan& plan);

}  // namespace stretto::detail::embedding
