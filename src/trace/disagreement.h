#pragma once

#include "trace/trace.h"

namespace stretto::detail::trace {

// The elements that this rank gives to, or takes from, the one in that place.
std::uint64_t send_count(const Trace& trace, RankCall participant, int group_rank);
std::uint64_t recv_count(const Trace& trace, RankCall participant, int group_rank);

// How the parties to one collective differ, in what their format tells; empty if they do not.
std::string disagreement_among(const Trace& trace, std::span<const RankCall> participants);

// A send and the receive that takes it. Either may be missing.
struct SendRecvPair {
  RankCall send;
  RankCall receive;
};

// Pairs transfers by group, ranks and tag, first in first out. Where a record has wrapped, they are
// counted from the last that finished on both sides.
std::vector<SendRecvPair> pair_sends_and_recvs(const Trace& trace);

std::string disagreement_in(const Trace& trace, const SendRecvPair& send_recv);

}  // namespace stretto::detail::trace
