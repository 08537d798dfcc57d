#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "embedding/word_buffer.h"

namespace stretto::detail::embedding {

// No table has a row with this number.
inline constexpr std::uint32_t kNoRow = std::numeric_limits<std::uint32_t>::max();

// What one rank asks of another rank's shard of one table: a sum of rows for each bag. The buffer
// of ids that goes to a rank is a series of requests. The buffer of results has a row for each bag
// of each request, and each request's rows start on a cache line.
struct LookupRequest {
  std::uint32_t table = 0;
  std::uint32_t padding_row = kNoRow;  // The row of the whole table that gets no gradient.
  std::span<const std::uint32_t> lengths;
  std::span<const std::uint32_t> ids;  // Ids count from the shard's first row.
  std::span<const float> weights;      // Without weights, every id has the weight 1.

  void write(WordWriter& out) const {
    out.append(table);
    out.append(padding_row);
    for (const std::size_t count : {lengths.size(), ids.size(), weights.size()}) out.append(count);
    out.append(lengths);
    out.append(ids);
    out.append(weights);
  }

  static LookupRequest read(WordReader& in) {
    const std::uint32_t table = in.take_number();
    const std::uint32_t padding_row = in.take_number();
    const std::uint32_t bags = in.take_number();
    const std::uint32_t ids = in.take_number();
    const std::uint32_t weights = in.take_number();
    return {table, padding_row, in.take<std::uint32_t>(bags), in.take<std::uint32_t>(ids),
            in.take<float>(weights)};
  }
};

}  // namespace stretto::detail::embedding
