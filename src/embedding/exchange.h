#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "call/call.h"
#include "embedding/word_buffer.h"

namespace stretto::detail::embedding {

enum class Phase : std::uint8_t { kIds, kResults, kGradients, kGradSync };

// What a rank sends to every other rank ahead of its buffer.
struct ExchangeHeader {
  Phase phase = Phase::kIds;
  // The batch is invalid, and the buffer holds the error's text instead of ids.
  bool has_error = false;
  // With kIds, the sender has a batch of its own; with kGradients, it has a gradient.
  bool present = false;
  std::uint64_t batch = 0;
  double learning_rate = 0;
  std::uint64_t words = 0;  // The size of the buffer that follows.
};

// An all-to-all whose sizes only the senders know: one all-to-all of headers, and then one of
// buffers. `header` and `out` are read only when the exchange starts to run, so earlier work on its
// stream may fill them. `headers` and `in` are the results, by sending rank.
struct Exchange {
  ExchangeHeader header;
  std::vector<WordBuffer> out = {};  // One buffer for each rank; an empty list sends nothing.
  std::vector<ExchangeHeader> headers = {};
  std::vector<WordBuffer> in = {};
};

// Returns the calls that perform the exchange. They fail the group if the ranks' phases or batch
// numbers differ. A rank's buffer for itself is not copied.
std::unique_ptr<CallSequence> exchange_call_sequence(
    std::shared_ptr<Exchange> exchange, Heap& heap, int rank,
    std::shared_ptr<const std::vector<int>> global_ranks);

}  // namespace stretto::detail::embedding
