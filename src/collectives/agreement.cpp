#include "collectives/agreement.h"

#include <algorithm>
#include <vector>

#include "base/errors.h"
#include "collectives/route.h"

namespace stretto::detail {
namespace {

struct Counts {
  std::uint64_t given;
  std::uint64_t expected;
};

bool agree(const Header& a, const Header& b, bool loose_dtypes) {
  Signature like_a = b.signature;
  if (loose_dtypes && !reduces(a.signature.op) &&
      size_of(a.signature.dtype) == size_of(b.signature.dtype)) {
    like_a.dtype = a.signature.dtype;
  }
  return a.signature.word() == like_a.word() && (a.count == b.count || counts_vary(like_a.op));
}

[[noreturn]] void fail(Channel& channel, const std::string& text) {
  throw channel.members().fail(
      Error(ErrorKind::kMismatch, cat(channel.name(), ", call ", channel.calls, ": ", text)));
}

}  // namespace

std::uint64_t balance_of(const Call& call, int rank, int size) {
  if (!counts_vary(call.signature.op)) {
    const auto even = [&](const Side& side) {
      return side.pieces == nullptr ||
             std::all_of(side.pieces, side.pieces + size,
                         [&](Piece piece) { return piece.count == side.count; });
    };
    if (even(call.in) && even(call.out)) return 0;
  }
  const Route route(call, rank);
  std::uint64_t balance = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    if (route.gives_to(peer)) balance += piece_hash(rank, peer, route.given_to(peer).count);
    if (route.takes_from(peer)) balance -= piece_hash(peer, rank, route.taken_from(peer).count);
  }
  return balance;
}

void check_signatures(Channel& channel) {
  const Members& members = channel.members();
  const auto same_party = [&](int a, int b) {
    return agree(channel.header(a), channel.header(b), members.loose_dtypes());
  };
  std::vector<std::vector<int>> parties;
  for (int rank = 0; rank < channel.size(); ++rank) {
    const auto party = std::ranges::find_if(
        parties, [&](const auto& ranks) { return same_party(ranks[0], rank); });
    (party != parties.end() ? *party : parties.emplace_back()).push_back(rank);
  }
  if (parties.size() == 1) return;

  // The smallest party is the likeliest culprit, so it comes first.
  std::ranges::stable_sort(parties, {}, &std::vector<int>::size);
  std::string text;
  for (std::size_t i = 0; i < parties.size(); ++i) {
    const Header& header = channel.header(parties[i][0]);
    if (i > 0) text += i + 1 == parties.size() ? ", but " : ", ";
    text += cat(rank_list(members.global(parties[i])), " called ",
                describe(members.global(header.signature), header.count));
  }
  const auto only_dtype_differs = [&](const auto& party) {
    return agree(channel.header(0), channel.header(party[0]), true);
  };
  if (std::ranges::all_of(parties, only_dtype_differs))
    text += ". STRETTO_LOOSE_DTYPES=1 allows this.";
  fail(channel, text);
}

void stage_counts(Channel& channel, const Call& call) {
  const Route route(call, channel.rank());
  auto* counts = reinterpret_cast<Counts*>(channel.next_buffer(channel.size() * sizeof(Counts)));
  for (int peer = 0; peer < channel.size(); ++peer) {
    counts[peer] = {route.given_to(peer).count, route.taken_from(peer).count};
  }
}

void report_counts(Channel& channel, const Call& call) {
  constexpr int kMostShown = 4;
  const Members& members = channel.members();
  const auto counts = [&](int rank) {
    return reinterpret_cast<const Counts*>(channel.buffer(rank));
  };
  std::string text = cat("the sizes in ", name_of(call.signature.op), " disagree: ");
  int found = 0;
  for (int giver = 0; giver < channel.size(); ++giver) {
    for (int taker = 0; taker < channel.size(); ++taker) {
      const std::uint64_t given = counts(giver)[taker].given;
      const std::uint64_t expected = counts(taker)[giver].expected;
      if (given == expected || ++found > kMostShown) continue;
      text += cat(found > 1 ? "; " : "", "rank ", members.global(giver), " sends ", given,
                  " elements to rank ", members.global(taker), ", but rank ", members.global(taker),
                  " expects ", expected);
    }
  }
  if (found > kMostShown) text += cat("; and ", found - kMostShown, " more pairs");
  fail(channel, text);
}

}  // namespace stretto::detail
