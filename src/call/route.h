#pragma once

#include <algorithm>
#include <cstddef>

#include "call/call.h"

namespace stretto::detail {

// Who sends data to whom in a collective, as one rank sees it.
class Route {
 public:
  Route(const Call& call, int rank) : call_(call), rank_(rank) {}

  bool sends_to(int rank) const { return flows(call_.signature, rank_, rank); }
  bool receives_from(int rank) const { return flows(call_.signature, rank, rank_); }

  // These return an empty segment where no data flows.
  Segment sent_to(int rank) const { return sends_to(rank) ? call_.in.at(rank) : Segment{}; }
  Segment received_from(int rank) const {
    return receives_from(rank) ? call_.out.at(rank) : Segment{};
  }

 private:
  const Call& call_;
  int rank_;
};

// The count in a call's header.
inline std::size_t longest_segment(const Call& call) {
  return std::max(call.in.count, call.out.count);
}

inline std::size_t longest_segment_bytes(const Call& call) {
  return longest_segment(call) * size_of(call.signature.dtype);
}

}  // namespace stretto::detail
