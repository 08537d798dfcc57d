#include "runtime/call.h"

#include <algorithm>
#include <array>

#include "base/errors.h"

namespace stretto::detail {

Side Side::listed(std::vector<Piece> pieces) {
  Side side;
  for (const Piece& piece : pieces) side.count = std::max(side.count, piece.count);
  side.pieces = std::move(pieces);
  return side;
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
  if (reduces(op)) text += cat(", ", name_of(signature.reduction));
  if (from_root(op) || to_root(op)) text += cat(", root ", signature.root);
  if (is_transfer(op)) {
    text += op == Op::kSend ? ", to " : ", from ";
    text += signature.root == kAnySource ? "any rank" : cat("rank ", signature.root);
    text += cat(", tag ", tag);
  }
  text += ")";
  if ((signature.flags & Signature::kSparse) != 0) return cat("a sparse all_reduce, as ", text);
  if ((signature.flags & Signature::kMoreFollow) != 0) text += " with more tensors to follow";
  return text;
}

void validate(const Call& call, int size) {
  const auto [op, dtype, reduction, flags, root] = call.signature;
  if (static_cast<std::size_t>(dtype) >= kDTypes.size() ||
      static_cast<std::size_t>(reduction) >= kReduceOps.size()) {
    reject(name_of(op), ": unknown dtype ", static_cast<int>(dtype), " or reduction ",
           static_cast<int>(reduction));
  }
  if ((root < 0 || root >= size) && (op != Op::kRecv || root != kAnySource)) {
    reject(name_of(op), is_transfer(op) ? ": peer " : ": root ", root,
           " is out of range; the group has ranks 0 to ", size - 1);
  }
  if (call.tag < 0) reject(name_of(op), ": tag ", call.tag, " is negative");
  if (reduces(op) && !can_reduce(dtype, reduction)) {
    reject(name_of(op), ": the reduction ", name_of(reduction), " is not defined for ",
           name_of(dtype));
  }
}

}  // namespace stretto::detail
