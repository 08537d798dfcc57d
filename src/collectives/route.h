#pragma once

#include <algorithm>
#include <cstddef>

#include "runtime/call.h"

namespace stretto::detail {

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

}  // namespace stretto::detail
