#pragma once

#include <cstdint>
#include <string>

#include "call/call.h"
#include "call/route.h"
#include "collectives/channel.h"

// Whether all ranks made the same call. Every rank reads the same headers, so all reach the same
// result, in the same words.
namespace stretto::detail {

constexpr std::uint64_t segment_hash(std::uint64_t sender, std::uint64_t receiver,
                                     std::uint64_t count) {
  return mix64((sender << 32 | receiver) * 0x9e3779b97f4a7c15 + count);
}

// Over all ranks, the balances add up to zero exactly when every segment has the size that its
// receiver expects (but for a chance of 2^-64): each sender adds a hash of (sender, receiver,
// count), and each receiver subtracts it. It is zero where the counts in the headers already say it
// all.
std::uint64_t balance_of(const Call& call, int rank, int size);

// The same, where counts vary but all of this rank's segments have this one.
constexpr std::uint64_t even_balance(Signature signature, std::size_t count, int rank, int size) {
  std::uint64_t balance = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    if (flows(signature, rank, peer)) balance += segment_hash(rank, peer, count);
    if (flows(signature, peer, rank)) balance -= segment_hash(peer, rank, count);
  }
  return balance;
}

// What a rank says of its call.
struct SignatureAndCount {
  Signature signature;
  std::uint64_t count = 0;  // Of the longest segment.
};

bool agree(const SignatureAndCount& a, const SignatureAndCount& b, bool loose_dtypes);

// Who called what; empty if they agree. Both lists are by rank.
std::string describe_signatures(std::span<const SignatureAndCount> claims,
                                const std::vector<int>& global_ranks, bool loose_dtypes);

// The elements of one rank's segments for, and from, another.
struct Counts {
  std::uint64_t given = 0;
  std::uint64_t expected = 0;
};

std::vector<Counts> counts_of(const Call& call, int rank, int size);
// `counts(rank)` gives that rank's.
std::string describe_counts(Op op, const std::vector<int>& global_ranks,
                            const std::function<const Counts*(int)>& counts);

// Throws kMismatch, having failed the group, unless the signatures and counts in this round's
// headers agree. The caller has found that they are not identical.
void check_signatures(Channel& channel);

// When the balances don't add up, one more round shows all counts to all ranks.
void stage_counts(Channel& channel, const Call& call);
[[noreturn]] void report_counts(Channel& channel, const Call& call);

}  // namespace stretto::detail
