#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "call/call.h"
#include "embedding/word_buffer.h"

namespace stretto::detail::embedding {

enum class Phase : std::uint8_t { kIds, kResults, kGradients, kGradSync };

// What a rank tells every other along with its blocks.
struct ExchangeHeader {
  Phase phase = Phase::kIds;
  bool has_error = false;  // With kIds: its block is a message, and the batch is void.
  bool present = false;    // It has a batch of its own, or a gradient.
  std::uint64_t batch = 0;
  double learning_rate = 0;
  std::uint64_t words = 0;
};

// An all-to-all whose sizes only the senders know. `header` and `out` are read when its turn comes.
struct Exchange {
  ExchangeHeader header;
  std::vector<WordBuffer> out = {};  // By rank, or none.
  std::vector<ExchangeHeader> headers = {};
  std::vector<WordBuffer> in = {};
};

// It fails the group if the ranks' phases or batches differ. A rank's block for itself is not
// copied.
std::unique_ptr<CallSequence> exchange_call_sequence(
    std::shared_ptr<Exchange> exchange, Heap& heap, int rank,
    std::shared_ptr<const std::vector<int>> global_ranks);

}  // namespace stretto::detail::embedding
