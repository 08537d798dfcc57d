#pragma once

#include <algorithm>
#include <cstddef>

#include "runtime/call.h"

namespace stretto::detail {

constexpr bool flows(Signature signature, int giver, int taker) {
  if (from_root(signature.op)) return giver == signature.root;
  return !to_root(signature.op) || taker == signature.root;
}

// Who gives data to whom in a collective, as one rank sees it.
class Route {
 public:
  Route(const Call& call, int rank) : call_(call), rank_(rank) {}

  bool gives_to(int rank) const { return flows(call_.signature, rank_, rank); }
  bool takes_from(int rank) const { return flows(call_.signature, rank, rank_); }

  // Empty where nothing flows.
  Piece given_to(int rank) const { return gives_to(rank) ? call_.in.at(rank) : Piece{}; }
  Piece taken_from(int rank) const { return takes_from(rank) ? call_.out.at(rank) : Piece{}; }

 private:
  const Call& call_;
  int rank_;
};

// The count in a call's header.
inline std::size_t longest_piece(const Call& call) {
  return std::max(call.in.count, call.out.count);
}

// Whether no rank knows the sizes of all pieces, so that their longest need not be the same.
constexpr bool counts_vary(Op op) {
  return op == Op::kAllToAll || op == Op::kGather || op == Op::kScatter;
}

}  // namespace stretto::detail
