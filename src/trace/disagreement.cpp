#include "trace/disagreement.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <tuple>
#include <utility>

#include "base/text.h"
#include "call/check.h"

namespace stretto::detail::trace {
namespace {

bool same_call(const Entry& a, const Entry& b) {
  const auto known = [&](Entry::Flags flag) { return !a.has(flag) && !b.has(flag); };
  // Under STRETTO_LOOSE_DTYPES, a collective that only copies succeeds with dtypes of equal size.
  const bool loose = !reduces(a.op()) && a.state == State::kDone && b.state == State::kDone &&
                     size_of(a.signature.dtype) == size_of(b.signature.dtype);
  return a.op() == b.op() && a.signature.flags == b.signature.flags &&
         (a.signature.dtype == b.signature.dtype || loose || !known(Entry::kNoDType)) &&
         (a.signature.reduction == b.signature.reduction || !known(Entry::kNoReduction)) &&
         (a.signature.root == b.signature.root || !known(Entry::kNoRoot));
}

// Describes how the calls differ, or returns an empty text. Every participant must have an entry.
std::string different_calls(const Trace& trace, std::span<const RankCall> participants,
                            bool by_count) {
  const std::size_t size = trace.group_of(participants[0].entry->channel).ranks.size();
  std::vector<std::pair<const Entry*, std::vector<int>>> variants;
  for (const auto& [rank, entry] : participants) {
    auto variant = std::ranges::find_if(variants, [&, entry = entry](const auto& other) {
      return same_call(*other.first, *entry) &&
             (!by_count || other.first->count_per_peer(size) == entry->count_per_peer(size));
    });
    if (variant == variants.end()) variant = variants.insert(variant, {entry, {}});
    variant->second.push_back(rank->rank);
  }
  if (variants.size() == 1) return {};
  std::vector<RanksAndCall> calls;
  calls.reserve(variants.size());
  for (const auto& [entry, ranks] : variants) calls.push_back({ranks, trace.describe(*entry)});
  return describe_calls(std::move(calls));
}

// Calls `visit(sender, sent, receiver, expected)` for each pair of ranks in which the sender's
// count differs from the receiver's, until `visit` returns false.
template <class Visit>
void for_each_misfit(const Trace& trace, std::span<const RankCall> participants, Visit visit) {
  const TracedGroup& group = trace.group_of(participants[0].entry->channel);
  std::vector<int> group_ranks;
  group_ranks.reserve(participants.size());
  for (const RankCall& participant : participants)
    group_ranks.push_back(group.group_rank_of(participant.rank->rank));
  for (std::size_t from = 0; from < participants.size(); ++from) {
    for (std::size_t to = 0; to < participants.size(); ++to) {
      const std::uint64_t sent = send_count(trace, participants[from], group_ranks[to]);
      const std::uint64_t expected = recv_count(trace, participants[to], group_ranks[from]);
      if (sent != expected &&
          !visit(participants[from].rank->rank, sent, participants[to].rank->rank, expected))
        return;
    }
  }
}

std::string different_splits(const Trace& trace, std::span<const RankCall> participants) {
  std::string text;
  for_each_misfit(trace, participants,
                  [&](int sender, std::uint64_t sent, int receiver, std::uint64_t expected) {
                    text = cat("the sizes in ", name_of(participants[0].entry->op()),
                               " disagree: rank ", sender, " sends ", sent, " elements to rank ",
                               receiver, ", which expects ", expected);
                    return false;
                  });
  return text;
}

}  // namespace

std::uint64_t send_count(const Trace& trace, RankCall participant, int group_rank) {
  const Entry& entry = *participant.entry;
  const TracedGroup& group = trace.group_of(entry.channel);
  const int own = from_root(entry.op()) ? group.group_rank_of(participant.rank->rank) : 0;
  if (entry.op() == Op::kSend) return entry.signature.root == group_rank ? entry.in : 0;
  if (!flows(entry.signature, own, group_rank)) return 0;
  const auto& splits = participant.rank->details_of(entry).in_splits;
  if (!splits.empty()) return splits[group_rank];
  return input_is_per_peer(entry.op()) ? entry.in / group.ranks.size() : entry.in;
}

std::uint64_t recv_count(const Trace& trace, RankCall participant, int group_rank) {
  const Entry& entry = *participant.entry;
  const TracedGroup& group = trace.group_of(entry.channel);
  if (!flows(entry.signature, group_rank,
             to_root(entry.op()) ? group.group_rank_of(participant.rank->rank) : 0))
    return 0;
  const auto& splits = participant.rank->details_of(entry).out_splits;
  if (!splits.empty()) return splits[group_rank];
  return output_is_per_peer(entry.op()) ? entry.out / group.ranks.size() : entry.out;
}

std::string disagreement_among(const Trace& trace, std::span<const RankCall> all) {
  std::vector<RankCall> participants;
  bool uneven = false;
  bool known = true;
  for (const RankCall& participant : all) {
    if (participant.entry == nullptr || participant.entry->has(Entry::kNoOp)) continue;
    participants.push_back(participant);
    const CallDetails& details = participant.rank->details_of(*participant.entry);
    uneven |= !details.in_splits.empty() || !details.out_splits.empty();
    known &= !participant.entry->has(Entry::kNoSplits) && !participant.entry->has(Entry::kNoCount);
  }
  if (participants.size() < 2) return {};
  std::string text = different_calls(trace, participants, known && !uneven);
  if (!text.empty() || !known || participants[0].entry->has(Entry::kNoRoot)) return text;
  const auto is_asymmetric = [](const RankCall& participant) {
    return participant.entry->in != participant.entry->out;
  };
  const bool asymmetric = participants[0].entry->op() == Op::kAllToAll &&
                          std::ranges::any_of(participants, is_asymmetric);
  return uneven || asymmetric ? different_splits(trace, participants) : text;
}

std::vector<int> ranks_with_odd_splits(const Trace& trace, std::span<const RankCall> participants) {
  std::map<int, std::size_t> misfits;
  std::size_t most = 0;
  for_each_misfit(trace, participants, [&](int sender, std::uint64_t, int receiver, std::uint64_t) {
    for (const int rank : {sender, receiver}) most = std::max(most, ++misfits[rank]);
    return true;
  });
  std::vector<int> ranks;
  for (const auto& [rank, count] : misfits) {
    if (count == most) ranks.push_back(rank);
  }
  return ranks;
}

std::vector<SendRecvPair> pair_sends_and_recvs(const Trace& trace) {
  std::map<std::tuple<std::uint32_t, int, int, int>, std::array<std::vector<RankCall>, 2>>
      transfers;
  std::vector<SendRecvPair> pairs;
  for (const auto& [number, rank] : trace.ranks) {
    for (const Entry& entry : rank.calls) {
      if (!is_transfer(entry.op())) continue;
      const bool sends = entry.op() == Op::kSend;
      const bool has_peer = entry.signature.root >= 0 && !entry.has(Entry::kNoRoot);
      const int peer = has_peer ? trace.group_of(entry.channel).ranks[entry.signature.root] : -1;
      transfers[{trace.channels[entry.channel].group, sends ? number : peer, sends ? peer : number,
                 entry.tag}][sends ? 0 : 1]
          .push_back({&rank, &entry});
    }
  }
  for (auto& [key, sides] : transfers) {
    const auto is_done = [](const RankCall& participant) {
      return participant.entry->state == State::kDone;
    };
    const auto has_wrapped = [](const auto& side) {
      return !side.empty() && (side[0].rank->wrapped || side[0].rank->only_unfinished);
    };
    const auto lead =
        std::ranges::any_of(sides, has_wrapped)
            ? std::ranges::count_if(sides[0], is_done) - std::ranges::count_if(sides[1], is_done)
            : 0;
    std::vector<RankCall>& behind = sides[lead > 0 ? 1 : 0];
    behind.insert(behind.begin(), std::abs(lead), RankCall());
    const std::size_t count = std::max(sides[0].size(), sides[1].size());
    for (auto& side : sides) side.resize(count);
    for (std::size_t i = 0; i < count; ++i) pairs.push_back({sides[0][i], sides[1][i]});
  }
  return pairs;
}

std::string disagreement_in(const Trace& trace, const SendRecvPair& send_recv) {
  const auto& [send, receive] = send_recv;
  if (send.entry == nullptr || receive.entry == nullptr || receive.entry->state == State::kDone ||
      (send.entry->in == receive.entry->out &&
       send.entry->signature.dtype == receive.entry->signature.dtype)) {
    return {};
  }
  return cat("rank ", receive.rank->rank, " called ", trace.describe(*receive.entry), ", but rank ",
             send.rank->rank, " called ", trace.describe(*send.entry));
}

}  // namespace stretto::detail::trace
