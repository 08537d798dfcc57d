#pragma once

#include <cstddef>

#include "call/call.h"
#include "call/route.h"
#include "transport/shm/channel.h"

namespace stretto::detail {

// A collective as a series of rounds: stage, post, wait for all ranks, collect. Neither step waits,
// so the same code serves a blocking call on the stack and an asynchronous one on the heap.
class Algorithm {
 public:
  Algorithm(Channel& channel, const Call& call)
      : channel_(channel),
        call_(call),
        route_(call, channel.rank()),
        element_bytes_(size_of(call.signature.dtype)) {}
  virtual ~Algorithm() = default;

  // Writes this rank's part of `round`, before it is posted. Round 0 may also fill the header's
  // payload.
  virtual void stage(std::size_t round) = 0;
  // Reads the round that has arrived, and says whether it was the last.
  virtual bool collect(std::size_t round) = 0;
  // The Header::Choices that were made in staging round 0.
  std::uint32_t choices() const { return choices_; }

 protected:
  // Offers this rank's input for zero-copy reading, by writing each peer's Offset into the next
  // buffer. Returns false unless all of the input is in the arena and is large enough.
  template <class SegmentFor>
  bool expose(std::size_t bytes, SegmentFor segment_for) {
    if (bytes < channel_.tuning().zero_copy) return false;
    const Mapping& arena = channel_.peer(channel_.rank()).process->mapping();
    Offset* offsets = nullptr;
    for (int rank = 0; rank < channel_.size(); ++rank) {
      const Segment segment = segment_for(rank);
      if (rank == channel_.rank() || segment.count == 0) continue;
      const auto offset = arena.find(segment.data, segment.count * element_bytes_);
      if (!offset) return false;
      offsets = reinterpret_cast<Offset*>(channel_.next_buffer(channel_.size() * sizeof(Offset)));
      offsets[rank] = *offset;
    }
    return offsets != nullptr;
  }

  // The input that `rank` has exposed to this one, or null if it has staged its input instead.
  const std::byte* exposed_by(int rank) const {
    if ((channel_.header(rank).choices() & Header::kZeroCopyInput) == 0) return nullptr;
    return in_arena_of(rank,
                       reinterpret_cast<const Offset*>(channel_.buffer(rank))[channel_.rank()]);
  }

  const std::byte* in_arena_of(int rank, Offset offset) const {
    return channel_.peer(rank).process->mapping().at(offset);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes, bool cached = false) {
    channel_.counters.bytes_read += bytes;
    channel_.transport().kernels().copy(to, from, bytes, cached);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes, Bypass& bypass) {
    channel_.counters.bytes_read += bytes;
    channel_.transport().kernels().copy(to, from, bytes, bypass);
  }

  // Copies into an output that has a segment of at most `segment_bytes` for each rank.
  void collect_segment(std::byte* to, const std::byte* from, std::size_t bytes,
                       std::size_t segment_bytes, bool is_own) {
    const std::size_t touched_bytes = segment_bytes * channel_.size();
    if (touched_bytes >= channel_.tuning().uncached) {
      copy(to, from, bytes, channel_.collecting.at(is_own ? 0 : 1));
    } else {
      copy(to, from, bytes, touched_bytes <= channel_.tuning().cached);
    }
  }

  void reduce(ReduceOp op, const ReduceArgs& args, std::size_t bytes) {
    channel_.counters.bytes_read += bytes * args.source_count;
    const std::size_t count = bytes >> std::countr_zero(element_bytes_);
    channel_.transport().kernels().reduce(call_.signature.dtype, op, args, count);
  }

  // Reduces the channel's operands.
  void reduce_operands(std::byte* out, const std::byte* residual, std::size_t bytes,
                       std::size_t ahead = 0) {
    reduce(call_.signature.reduction,
           {out, channel_.operands.data(), channel_.size(), channel_.factors.data(), residual, 0,
            ahead},
           bytes);
  }

  bool has_factor() const { return call_.signature.reduction == ReduceOp::kPremulSum; }
  void read_factors() {
    if (!has_factor()) return;
    for (int rank = 0; rank < channel_.size(); ++rank) {
      channel_.factors[rank] = channel_.header(rank).details.factor;
    }
  }

  // How many of a segment's bytes fall into the window of `window_bytes` that starts at `offset`.
  static std::size_t part(std::size_t segment_bytes, std::size_t offset, std::size_t window_bytes) {
    return offset < segment_bytes ? std::min(window_bytes, segment_bytes - offset) : 0;
  }

  Channel& channel_;
  const Call& call_;
  const Route route_;
  const std::size_t element_bytes_;
  std::uint32_t choices_ = 0;
};

}  // namespace stretto::detail
