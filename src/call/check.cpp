#include "call/check.h"

#include <algorithm>
#include <set>
#include <vector>

#include "base/text.h"
#include "call/route.h"

namespace stretto::detail {

bool agree(const SignatureAndCount& a, const SignatureAndCount& b, bool loose_dtypes) {
  Signature like_a = b.signature;
  if (loose_dtypes && !reduces(a.signature.op) &&
      size_of(a.signature.dtype) == size_of(b.signature.dtype)) {
    like_a.dtype = a.signature.dtype;
  }
  return a.signature.word() == like_a.word() && (a.count == b.count || counts_vary(like_a.op));
}

std::uint64_t balance_of(const Call& call, int rank, int size) {
  if (!counts_vary(call.signature.op)) {
    const auto even = [&](const BufferList& list) {
      return list.segments == nullptr ||
             std::all_of(list.segments, list.segments + size,
                         [&](Segment segment) { return segment.count == list.count; });
    };
    if (even(call.in) && even(call.out)) return 0;
  }
  const Route route(call, rank);
  std::uint64_t balance = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    if (route.sends_to(peer)) balance += segment_hash(rank, peer, route.sent_to(peer).count);
    if (route.receives_from(peer))
      balance -= segment_hash(peer, rank, route.received_from(peer).count);
  }
  return balance;
}

std::vector<Counts> counts_of(const Call& call, int rank, int size) {
  const Route route(call, rank);
  std::vector<Counts> counts(size);
  for (int peer = 0; peer < size; ++peer)
    counts[peer] = {route.sent_to(peer).count, route.received_from(peer).count};
  return counts;
}

std::uint64_t balance_of(std::span<const Counts> counts, int rank) {
  std::uint64_t balance = 0;
  for (int peer = 0; peer < std::ssize(counts); ++peer) {
    balance += segment_hash(rank, peer, counts[peer].sent);
    balance -= segment_hash(peer, rank, counts[peer].expected);
  }
  return balance;
}

std::string describe_calls(std::vector<RanksAndCall> calls) {
  std::ranges::stable_sort(calls, {}, [](const RanksAndCall& each) { return each.ranks.size(); });
  std::string text;
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (i > 0) text += i + 1 == calls.size() ? ", but " : ", ";
    text += cat(rank_list(calls[i].ranks), " called ", calls[i].call);
  }
  return text;
}

std::optional<Mismatch> compare_signatures(std::span<const SignatureAndCount> calls,
                                           const std::vector<int>& global_ranks,
                                           bool loose_dtypes) {
  std::vector<std::vector<int>> sets;  // The ranks within each set agree.
  for (int rank = 0; rank < std::ssize(calls); ++rank) {
    auto set = std::ranges::find_if(sets, [&](const std::vector<int>& ranks) {
      return agree(calls[ranks[0]], calls[rank], loose_dtypes);
    });
    if (set == sets.end()) set = sets.emplace(set);
    set->push_back(rank);
  }
  if (sets.size() == 1) return std::nullopt;

  std::vector<RanksAndCall> described;
  bool only_dtypes_differ = true;
  for (const std::vector<int>& ranks : sets) {
    only_dtypes_differ &= agree(calls[0], calls[ranks[0]], true);
    auto [signature, count] = calls[ranks[0]];
    signature.root = global_ranks[signature.root];
    described.push_back({{}, describe(signature, count)});
    for (const int rank : ranks) described.back().ranks.push_back(global_ranks[rank]);
  }
  const auto size_of_set = [](const std::vector<int>& ranks) { return ranks.size(); };
  Mismatch mismatch = {std::ranges::min(sets, {}, size_of_set), describe_calls(described)};
  if (only_dtypes_differ) mismatch.text += ". STRETTO_LOOSE_DTYPES=1 allows this.";
  return mismatch;
}

std::optional<Mismatch> compare_counts(Op op, const std::vector<int>& global_ranks,
                                       const std::function<const Counts*(int rank)>& counts) {
  constexpr int kMaxShown = 4;
  std::string text = cat("the sizes in ", name_of(op), " disagree: ");
  std::set<int> ranks;
  int found = 0;
  for (int sender = 0; sender < std::ssize(global_ranks); ++sender) {
    for (int receiver = 0; receiver < std::ssize(global_ranks); ++receiver) {
      const std::uint64_t sent = counts(sender)[receiver].sent;
      const std::uint64_t expected = counts(receiver)[sender].expected;
      if (sent == expected) continue;
      ranks.insert({sender, receiver});
      if (++found > kMaxShown) continue;
      text += cat(found > 1 ? "; " : "", "rank ", global_ranks[sender], " sends ", sent,
                  " elements to rank ", global_ranks[receiver], ", but rank ",
                  global_ranks[receiver], " expects ", expected);
    }
  }
  if (found == 0) return std::nullopt;
  if (found > kMaxShown) text += cat("; and ", found - kMaxShown, " more pairs");
  return Mismatch{{ranks.begin(), ranks.end()}, text};
}

}  // namespace stretto::detail
