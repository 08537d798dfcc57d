#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "call/call.h"
#include "embedding/word_buffer.h"

namespace stretto::detail::embedding {

enum class Phase : std::uint8_t {
  kIds,
  kResults,
  kGradients,
  kReplicaSums,
  kSquares,
  kNorms,
  kStep
};

// The phase's name in the record of calls.
std::string_view label_of(Phase phase);

// What a rank sends to every other rank ahead of its buffer.
struct ExchangeHeader {
  Phase phase = Phase::kIds;
  // With kIds, the batch is invalid, and the buffer holds the error's text instead of ids. With
  // kGradients, some of the sender's gradients are not finite.
  bool has_error = false;
  bool present = false;  // With kIds, as in Bags::send.
  std::uint64_t batch = 0;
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

  bool has_error() const { return std::ranges::any_of(headers, &ExchangeHeader::has_error); }
};

// Returns the calls that perform the exchange. They fail the group if the ranks' phases or batch
// numbers differ. A rank's buffer for itself is not copied.
std::unique_ptr<CallSequence> exchange_call_sequence(
    std::shared_ptr<Exchange> exchange, Heap& heap, int rank,
    std::shared_ptr<const std::vector<int>> global_ranks);

}  // namespace stretto::detail::embedding
