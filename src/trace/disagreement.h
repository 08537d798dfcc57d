#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "trace/trace.h"

namespace stretto::detail::trace {

// How many elements the participant sends to, or receives from, the given rank of its group.
std::uint64_t send_count(const Trace& trace, RankCall participant, int group_rank);
std::uint64_t recv_count(const Trace& trace, RankCall participant, int group_rank);

// Describes how the ranks' calls of one collective differ, as far as the format records them. The
// text is empty if they agree.
std::string disagreement_among(const Trace& trace, std::span<const RankCall> participants);

// The ranks that most often disagree with a peer on how many elements pass between them. All
// participants must have an entry.
std::vector<int> ranks_with_odd_splits(const Trace& trace, std::span<const RankCall> participants);

// A send and the receive that takes it. Either may be missing.
struct SendRecvPair {
  RankCall send;
  RankCall receive;
};

// Pairs sends with receives by group, ranks and tag, first in, first out. Where a record has
// wrapped, the pairs are aligned at the last transfer that finished on both sides.
std::vector<SendRecvPair> pair_sends_and_recvs(const Trace& trace);

// Describes how a receive differs from its send. The text is empty if they agree.
std::string disagreement_in(const Trace& trace, const SendRecvPair& send_recv);

}  // namespace stretto::detail::trace
