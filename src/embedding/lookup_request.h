#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "embedding/word_buffer.h"

namespace stretto::detail::embedding {

// What one rank asks of another rank's shard for one feature: a sum of rows for each bag. The
// buffer of ids that goes to a rank is a series of requests. The buffer of results, and later that
// of gradients, has a row for each bag of each request, and each request's rows start on a cache
// line.
struct LookupRequest {
  std::uint32_t feature = 0;
  std::span<const std::uint32_t> lengths;
  std::span<const std::uint32_t> ids;  // Ids count from the shard's first row.
  std::span<const float> weights;      // Without weights, every id has the weight 1.

  void write(WordWriter& out) const {
    for (const std::size_t n : {std::size_t{feature}, lengths.size(), ids.size(), weights.size()}) {
      out.append(n);
    }
    out.append(lengths);
    out.append(ids);
    out.append(weights);
  }

  static LookupRequest read(WordReader& in) {
    const std::uint32_t feature = in.take_number();
    const std::uint32_t bags = in.take_number();
    const std::uint32_t ids = in.take_number();
    const std::uint32_t weights = in.take_number();
    return {feature, in.take<std::uint32_t>(bags), in.take<std::uint32_t>(ids),
            in.take<float>(weights)};
  }
};

}  // namespace stretto::detail::embedding
