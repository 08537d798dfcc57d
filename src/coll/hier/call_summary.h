#pragma once

#include <optional>
#include <span>

#include "call/check.h"
#include "group/group_state.h"
#include "transport/net/buffer_pool.h"

namespace stretto::detail {

// Makes and merges the summaries of a call. A summary says whether a set of ranks agree on the call
// and, if it is small, holds their inputs or their partial result. Summaries are merged in the
// order of their hosts.
class CallSummarizer {
 public:
  // `fused` is FusedCalls::hash, or zero for a call that stands alone.
  CallSummarizer(const Call& call, std::uint64_t fused, const GroupState& group,
                 std::size_t capacity, const BufferPool& pool)
      : call_(call),
        fused_(fused),
        rank_(group.rank()),
        size_(group.size()),
        capacity_(capacity),
        loose_dtypes_(group.loose_dtypes()),
        pool_(pool) {}

  // The largest size of a summary.
  std::size_t max_bytes() const { return sizeof(Head) + capacity_; }

  // False if this rank's input is too large for the summaries to finish the call.
  bool may_finish() const { return own_head().content != Content::kNothing; }
  NetBuffer own() const;
  NetBuffer merge(std::span<const NetBuffer> summaries) const;

  enum class Outcome : std::uint8_t { kDisagreed, kAgreed, kFinished };
  struct Conclusion {
    Outcome outcome = Outcome::kDisagreed;
    // The sum of the ranks' line_terms, if they made the call from different lines.
    std::optional<std::uint32_t> different_lines = {};
  };
  // Takes summaries that cover all ranks, and writes the call's output if they are enough for it.
  // Every rank must pass the same list: merging some entries first would add a rounding step.
  Conclusion conclude(std::span<const NetBuffer> summaries) const;

 private:
  enum class Content : std::uint8_t { kNothing, kInputs, kPartialResult };

  struct alignas(16) Head {
    SignatureAndCount call;
    std::uint64_t balance = 0;
    std::uint64_t fused = 0;  // A hash of the fused Calls.
    std::uint32_t bytes = 0;
    Content content = Content::kNothing;
    bool differ = false;
    bool lines_differ = false;
    std::uint16_t line = 0;   // Site::line, of the first rank.
    std::uint32_t lines = 0;  // The sum of the ranks' line_terms.
  };

  // The start of one rank's input. A table of uint32 follows, with the offset of each segment and
  // of the end of the last one, and then the segments. If there is one for each rank, the sender's
  // own is left empty, since nobody else needs it.
  struct alignas(16) Input {
    std::int32_t rank = 0;
    std::uint32_t bytes = 0;  // The size of this struct, the table, the segments and the padding.
    double factor = 1;
  };

  static const Head& head_of(const NetBuffer& summary) {
    return *reinterpret_cast<const Head*>(summary.data());
  }
  static std::span<const std::byte> content_of(const NetBuffer& summary) {
    return {summary.data() + sizeof(Head), head_of(summary).bytes};
  }
  Head own_head() const;
  Head merged_head(std::span<const NetBuffer> summaries) const;
  bool has_input() const { return !from_root(call_.signature.op) || call_.signature.root == rank_; }
  bool keeps_segment(int segment) const { return segments() > 1 && segment == rank_; }
  int segments() const { return input_is_per_peer(call_.signature.op) ? size_ : 1; }
  std::size_t table_bytes() const {
    return round_up((segments() + 1) * sizeof(std::uint32_t), alignof(Input));
  }
  void write_input(std::byte* to, std::size_t bytes) const;
  void combine_partial_results(std::byte* out, std::span<const NetBuffer> summaries,
                               std::size_t first, std::size_t count, bool last) const;
  void finish_from_partial_results(std::span<const NetBuffer> summaries) const;
  void finish_from_inputs(std::span<const NetBuffer> summaries) const;

  const Call& call_;
  std::uint64_t fused_;
  int rank_;
  int size_;
  std::size_t capacity_;
  bool loose_dtypes_;
  const BufferPool& pool_;
};

}  // namespace stretto::detail
