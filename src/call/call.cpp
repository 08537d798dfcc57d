#include "call/call.h"

#include <algorithm>
#include <array>

#include "base/errors.h"

namespace stretto::detail {

BufferList BufferList::listed(const std::vector<Segment>& segments) {
  BufferList side;
  for (const Segment& segment : segments) side.count = std::max(side.count, segment.count);
  side.segments = segments.data();
  return side;
}

OwnedCall::OwnedCall(const Call& original, int size) : call(original) {
  const auto own = [&](BufferList& side, std::vector<Segment>& segments) {
    if (side.segments == nullptr) return;
    segments.assign(side.segments, side.segments + size);
    side.segments = segments.data();
  };
  own(call.in, in_segments);
  own(call.out, out_segments);
}

std::string_view name_of(Op op) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"barrier", "all_reduce", "reduce", "reduce_scatter", "broadcast", "scatter", "gather",
       "all_gather", "all_to_all", "send", "recv"});
  return kNames.at(static_cast<std::size_t>(op));
}

std::string describe(Signature signature, std::size_t count, int tag) {
  const Op op = signature.op;
  if (op == Op::kBarrier) return "barrier()";
  std::string text = cat(name_of(op), "(", name_of(signature.dtype), "[", count, "]");
  const bool is_watched = (signature.flags & Signature::kWatched) != 0;
  if (reduces(op) && signature.knows_reduction()) text += cat(", ", name_of(signature.reduction));
  if (has_root(op)) text += cat(", root ", signature.root);
  if (is_transfer(op)) {
    text += op == Op::kSend ? ", to " : ", from ";
    text += signature.root == kAnySource ? "any rank" : cat("rank ", signature.root);
    if (!is_watched) text += cat(", tag ", tag);
  }
  text += ')';
  if ((signature.flags & Signature::kSparse) != 0) return cat("a sparse all_reduce, as ", text);
  if ((signature.flags & Signature::kMoreFollow) != 0) text += " with more tensors to follow";
  return text;
}

void reject_invalid(const Call& call, int size) {
  const auto [op, dtype, reduction, flags, root] = call.signature;
  if (call.tag < 0) reject(name_of(op), ": tag ", call.tag, " is negative");
  if (root < 0 || root >= size) reject_rank(op, root, size);
  if (static_cast<std::size_t>(reduction) >= kReduceOps.size()) {
    reject(name_of(op), ": unknown reduction ", static_cast<int>(reduction));
  }
  reject(name_of(op), ": the reduction ", name_of(reduction), " is not defined for ",
         name_of(dtype));
}

void reject_rank(Op op, std::int64_t rank, int size) {
  reject(name_of(op), is_transfer(op) ? ": peer " : ": root ", rank,
         " is out of range; the group has ranks 0 to ", size - 1);
}

}  // namespace stretto::detail
