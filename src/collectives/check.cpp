#include "collectives/check.h"

#include <algorithm>
#include <vector>

#include "base/errors.h"
#include "call/route.h"

namespace stretto::detail {
namespace {

[[noreturn]] void fail(Channel& channel, const std::string& text) {
  throw channel.members().fail(
      Error(ErrorKind::kMismatch, cat(channel.name(), ", call ", channel.calls, ": ", text)));
}

}  // namespace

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
    const auto even = [&](const BufferList& side) {
      return side.segments == nullptr ||
             std::all_of(side.segments, side.segments + size,
                         [&](Segment segment) { return segment.count == side.count; });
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

std::string describe_signatures(std::span<const SignatureAndCount> claims,
                                const std::vector<int>& global_ranks, bool loose_dtypes) {
  std::vector<std::pair<SignatureAndCount, std::vector<int>>> parties;
  for (std::size_t rank = 0; rank < claims.size(); ++rank) {
    auto party = std::ranges::find_if(
        parties, [&](const auto& other) { return agree(other.first, claims[rank], loose_dtypes); });
    if (party == parties.end()) party = parties.insert(party, {claims[rank], {}});
    party->second.push_back(global_ranks[rank]);
  }
  if (parties.size() == 1) return {};

  // The smallest party is the likeliest culprit, so it comes first.
  std::ranges::stable_sort(parties, {}, [](const auto& party) { return party.second.size(); });
  std::string text;
  for (std::size_t i = 0; i < parties.size(); ++i) {
    auto [signature, count] = parties[i].first;
    signature.root = global_ranks[signature.root];
    if (i > 0) text += i + 1 == parties.size() ? ", but " : ", ";
    text += cat(rank_list(parties[i].second), " called ", describe(signature, count));
  }
  const auto only_dtype_differs = [&](const auto& party) {
    return agree(claims[0], party.first, true);
  };
  if (std::ranges::all_of(parties, only_dtype_differs))
    text += ". STRETTO_LOOSE_DTYPES=1 allows this.";
  return text;
}

std::vector<Counts> counts_of(const Call& call, int rank, int size) {
  const Route route(call, rank);
  std::vector<Counts> counts(size);
  for (int peer = 0; peer < size; ++peer)
    counts[peer] = {route.sent_to(peer).count, route.received_from(peer).count};
  return counts;
}

std::string describe_counts(Op op, const std::vector<int>& global_ranks,
                            const std::function<const Counts*(int)>& counts) {
  constexpr int kMaxShown = 4;
  std::string text = cat("the sizes in ", name_of(op), " disagree: ");
  int found = 0;
  for (int sender = 0; sender < std::ssize(global_ranks); ++sender) {
    for (int receiver = 0; receiver < std::ssize(global_ranks); ++receiver) {
      const std::uint64_t given = counts(sender)[receiver].given;
      const std::uint64_t expected = counts(receiver)[sender].expected;
      if (given == expected || ++found > kMaxShown) continue;
      text += cat(found > 1 ? "; " : "", "rank ", global_ranks[sender], " sends ", given,
                  " elements to rank ", global_ranks[receiver], ", but rank ",
                  global_ranks[receiver], " expects ", expected);
    }
  }
  if (found > kMaxShown) text += cat("; and ", found - kMaxShown, " more pairs");
  return text;
}

void check_signatures(Channel& channel) {
  std::vector<SignatureAndCount> claims(channel.size());
  for (int rank = 0; rank < channel.size(); ++rank)
    claims[rank] = {channel.header(rank).signature, channel.header(rank).count};
  const GroupState& members = channel.members();
  const std::string text =
      describe_signatures(claims, members.global_ranks(), members.loose_dtypes());
  if (!text.empty()) fail(channel, text);
}

void stage_counts(Channel& channel, const Call& call) {
  std::ranges::copy(
      counts_of(call, channel.rank(), channel.size()),
      reinterpret_cast<Counts*>(channel.next_buffer(channel.size() * sizeof(Counts))));
}

void report_counts(Channel& channel, const Call& call) {
  const auto counts = [&](int rank) {
    return reinterpret_cast<const Counts*>(channel.buffer(rank));
  };
  fail(channel, describe_counts(call.signature.op, channel.members().global_ranks(), counts));
}

}  // namespace stretto::detail
