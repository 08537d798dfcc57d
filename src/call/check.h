#pragma once

// The check: whether the ranks made the same call, and if not, how their calls differ. Every
// transport and the doctor compare and word calls through these functions.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "call/call.h"

namespace stretto::detail {

struct SignatureAndCount {
  Signature signature;
  std::uint64_t count = 0;  // The elements of the longest segment.
};

// Whether two ranks made the same collective call. With `loose_dtypes`, a call that only moves data
// may have different dtypes of one size.
bool agree(const SignatureAndCount& a, const SignatureAndCount& b, bool loose_dtypes);

// Whether a message of this dtype and count is what `receive` expects.
constexpr bool fits(const Call& receive, DType dtype, std::uint64_t count, bool loose_dtypes) {
  const DType expected = receive.signature.dtype;
  return receive.out.count == count &&
         (dtype == expected || (loose_dtypes && size_of(dtype) == size_of(expected)));
}

constexpr std::uint64_t segment_hash(std::uint64_t sender, std::uint64_t receiver,
                                     std::uint64_t count) {
  return mix64((sender << 32 | receiver) * 0x9e3779b97f4a7c15 + count);
}

// A checksum of a call's per-peer counts. Each sender adds a hash of (sender, receiver, count) for
// each of its segments, and each receiver subtracts the hash of what it expects. So the balances of
// all ranks add up to zero exactly when all counts match (but for a chance of 2^-64). The balance
// is zero for a call that is fully described by its SignatureAndCount.
std::uint64_t balance_of(const Call& call, int rank, int size);

// The balance of an all-to-all, scatter or gather in which all segments of this rank have `count`.
constexpr std::uint64_t even_balance(Signature signature, std::size_t count, int rank, int size) {
  std::uint64_t balance = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    if (flows(signature, rank, peer)) balance += segment_hash(rank, peer, count);
    if (flows(signature, peer, rank)) balance -= segment_hash(peer, rank, count);
  }
  return balance;
}

// The elements that one rank sends to a peer, and those that it expects from that peer.
struct Counts {
  std::uint64_t sent = 0;
  std::uint64_t expected = 0;
};

// Indexed by peer.
std::vector<Counts> counts_of(const Call& call, int rank, int size);

// The balance of a call with these counts.
std::uint64_t balance_of(std::span<const Counts> counts, int rank);

// Global ranks that all made the call that is described.
struct RanksAndCall {
  std::vector<int> ranks;
  std::string call;
};

// "rank 1 called a, but ranks 0, 2 called b". The smallest set of ranks comes first, because it is
// the likeliest to be at fault.
std::string describe_calls(std::vector<RanksAndCall> calls);

// How the ranks' calls differ.
struct Mismatch {
  std::vector<int> ranks;  // The group ranks that are likeliest to be at fault.
  std::string text;
};

// The two functions below return nothing if the ranks agree. Their arguments are indexed by group
// rank, and their texts use global ranks.
std::optional<Mismatch> compare_signatures(std::span<const SignatureAndCount> calls,
                                           const std::vector<int>& global_ranks, bool loose_dtypes);
// `counts(rank)` returns that rank's counts_of.
std::optional<Mismatch> compare_counts(Op op, const std::vector<int>& global_ranks,
                                       const std::function<const Counts*(int rank)>& counts);

}  // namespace stretto::detail
