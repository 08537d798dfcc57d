#pragma once

#include <cstdint>
#include <span>

#include "embedding/word_buffer.h"

namespace stretto::detail::embedding {

// What one rank asks of another's shard for one feature: a sum of rows for each bag. A request is a
// series of orders. Its answer, and later its gradient, has a row for each bag of each order, and
// every order starts on a cache line.
struct LookupRequest {
  std::uint32_t feature = 0;
  std::span<const std::uint32_t> lengths;
  std::span<const std::uint32_t> ids;  // From the shard's first row.
  std::span<const float> weights;      // Empty means ones.

  void write(WordWriter& out) const {
    for (const std::size_t n : {std::size_t{feature}, lengths.size(), ids.size(), weights.size()}) {
      out.append(n);
    }
    out.append(lengths);
    out.append(ids);
    out.append(weights);
  }

  static LookupRequest read(WordReader& in) {
    const auto head = in.take<std::uint32_t>(4);
    return {head[0], in.take<std::uint32_t>(head[1]), in.take<std::uint32_t>(head[2]),
            in.take<float>(head[3])};
  }
};

}  // namespace stretto::detail::embedding
