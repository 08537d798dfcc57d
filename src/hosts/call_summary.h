#pragma once

#include <span>

#include "collectives/check.h"
#include "hosts/net_buffer.h"

namespace stretto::detail {

// What some ranks together know of a call: whether they agree on it and, while it is small, their
// inputs or a partial result. Digests merge, in the order of their ranks' hosts, into that of all.
class CallSummarizer {
 public:
  CallSummarizer(const Call& call, int rank, int size, std::size_t room, bool loose_dtypes)
      : call_(call), rank_(rank), size_(size), room_(room), loose_dtypes_(loose_dtypes) {}

  // No summary is longer.
  std::size_t most_bytes() const { return sizeof(Head) + room_; }

  // False if this rank's input is too large for the summaries to finish the call.
  bool may_finish() const { return own_head().content != Content::kNothing; }
  NetBuffer own() const;
  NetBuffer merge(std::span<const std::byte* const> summaries) const;

  enum class Outcome : std::uint8_t { kDisagreed, kAgreed, kFinished };
  // Of the summary of all ranks. It writes the call's output if it can.
  Outcome conclude(const std::byte* summary) const;

 private:
  enum class Content : std::uint8_t { kNothing, kInputs, kPartialResult };

  struct alignas(16) Head {
    SignatureAndCount claim;
    std::uint64_t balance = 0;
    std::uint64_t device_stream = 0;  // The hash of its name.
    std::uint32_t bytes = 0;
    Content content = Content::kNothing;
    bool differ = false;
  };

  // One rank's input. If it deals, where each segment starts and the last one ends follows as
  // uint32.
  struct alignas(16) Input {
    std::int32_t rank = 0;
    std::uint32_t bytes = 0;  // With this, and padding.
    double factor = 1;
  };

  static const Head& head_of(const std::byte* summary) {
    return *reinterpret_cast<const Head*>(summary);
  }
  Head own_head() const;
  int segments() const { return input_is_per_peer(call_.signature.op) ? size_ : 1; }
  std::size_t table_bytes() const {
    return round_up((segments() + 1) * sizeof(std::uint32_t), alignof(Input));
  }
  void write_input(std::byte* to, std::size_t bytes) const;
  void finish_from_inputs(std::span<const std::byte> inputs) const;

  const Call& call_;
  int rank_;
  int size_;
  std::size_t room_;
  bool loose_dtypes_;
};

}  // namespace stretto::detail
