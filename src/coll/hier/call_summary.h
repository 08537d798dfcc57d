#pragma once

#include <span>

#include "call/check.h"
#include "group/group_state.h"
#include "transport/net/buffer_pool.h"

namespace stretto::detail {

// Makes and merges the summaries of a call. A summary says whether a set of ranks agree on the call
// and, if it is small, holds their inputs or their partial result. Summaries are merged in the
// order of their hosts, until one covers all ranks.
class CallSummarizer {
 public:
  // `fused` is FusedCalls::hash, or zero for a call that stands alone.
  CallSummarizer(const Call& call, std::uint64_t fused, const GroupState& group, std::size_t room,
                 const BufferPool& pool)
      : call_(call),
        fused_(fused),
        rank_(group.rank()),
        size_(group.size()),
        room_(room),
        loose_dtypes_(group.loose_dtypes()),
        pool_(pool) {}

  // The largest size of a summary.
  std::size_t max_bytes() const { return sizeof(Head) + room_; }

  // False if this rank's input is too large for the summaries to finish the call.
  bool may_finish() const { return own_head().content != Content::kNothing; }
  NetBuffer own() const;
  NetBuffer merge(std::span<const std::byte* const> summaries) const;

  enum class Outcome : std::uint8_t { kDisagreed, kAgreed, kFinished };
  // Reads the summary of all ranks, and writes the call's output if that is enough for it.
  Outcome conclude(const std::byte* summary) const;

 private:
  enum class Content : std::uint8_t { kNothing, kInputs, kPartialResult };

  struct alignas(16) Head {
    SignatureAndCount call;
    std::uint64_t balance = 0;
    std::uint64_t details = 0;  // A hash of Call::device_stream and of the fused Calls.
    std::uint32_t bytes = 0;
    Content content = Content::kNothing;
    bool differ = false;
  };

  // The start of one rank's input. A table of uint32 follows, with the offset of each segment and
  // of the end of the last one, and then the segments.
  struct alignas(16) Input {
    std::int32_t rank = 0;
    std::uint32_t bytes = 0;  // The size of this struct, the table, the segments and the padding.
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
  std::uint64_t fused_;
  int rank_;
  int size_;
  std::size_t room_;
  bool loose_dtypes_;
  const BufferPool& pool_;
};

}  // namespace stretto::detail
