#include "coll/hier/fused_calls.h"

#include <algorithm>

#include "base/numbers.h"
#include "call/route.h"

namespace stretto::detail {
namespace {

int input_segments(Op op, int size) { return input_is_per_peer(op) ? size : 1; }
int output_segments(Op op, int size) { return output_is_per_peer(op) ? size : 1; }

bool has_equal_segments(const Call& call, int size) {
  for (int rank = 0; rank < size; ++rank) {
    if (call.in.at(rank).count != call.out.at(rank).count) return false;
  }
  return true;
}

}  // namespace

std::size_t FusedCalls::count_followers(const Call& first, std::span<const Call> upcoming,
                                        const GroupState& group, const Tuning& tuning) {
  const Op op = first.signature.op;
  const bool can_fuse = op == Op::kAllReduce || op == Op::kAllGather || op == Op::kReduceScatter;
  // With loose dtypes, the ranks might not agree on where the dtype changes.
  if (upcoming.empty() || !can_fuse || group.loose_dtypes()) return 0;
  const std::size_t segments = op == Op::kAllReduce ? 1 : group.size();
  std::size_t total = 0;
  const auto add = [&](const Call& call) {
    const std::size_t bytes = longest_segment_bytes(call) * segments;
    total += bytes;
    return call.signature.dtype == first.signature.dtype && call.residual == nullptr &&
           has_equal_segments(call, group.size()) && bytes <= tuning.fused / 8 &&
           total <= tuning.fused;
  };
  return add(first) ? std::ranges::find_if_not(upcoming, add) - upcoming.begin() : 0;
}

FusedCalls::FusedCalls(const Call& first, std::span<const Call> followers, int size,
                       const BufferPool& pool)
    : calls_({&first}), size_(size), fused_(first) {
  for (const Call& call : followers) calls_.push_back(&call);
  std::size_t count = 0;
  for (const Call* call : calls_) {
    count += longest_segment(*call);
    hash_ = mix64(mix64(hash_ + call->signature.word()) + longest_segment(*call));
  }
  const Op op = first.signature.op;
  const std::size_t bytes = count * size_of(first.signature.dtype);
  in_ = pool.allocate(bytes * input_segments(op, size));
  out_ = op == Op::kAllReduce ? in_ : pool.allocate(bytes * output_segments(op, size));
  fused_.in = BufferList::strided(in_.data(), count, input_is_per_peer(op) ? bytes : 0);
  fused_.out = BufferList::strided(out_.data(), count, output_is_per_peer(op) ? bytes : 0);

  std::byte* next = in_.data();
  for (int segment = 0; segment < input_segments(op, size); ++segment) {
    for (const Call* call : calls_) {
      next = std::copy_n(call->in.at(segment).data, longest_segment_bytes(*call), next);
    }
  }
}

void FusedCalls::unpack_outputs() const {
  const std::byte* next = out_.data();
  for (int segment = 0; segment < output_segments(fused_.signature.op, size_); ++segment) {
    for (const Call* call : calls_) {
      std::copy_n(next, longest_segment_bytes(*call), call->out.at(segment).data);
      next += longest_segment_bytes(*call);
    }
  }
}

}  // namespace stretto::detail
