#include "torch/watched_call.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/numbers.h"
#include "torch/plan.h"

namespace stretto::adapter {
namespace {

using detail::Op;
using detail::watch::Announcement;
using ElementCounts = c10::SmallVector<std::uint64_t, 8>;

ElementCounts counts_of(const std::vector<at::Tensor>& tensors) {
  ElementCounts counts;
  for (const at::Tensor& tensor : tensors) counts.push_back(tensor.defined() ? tensor.numel() : 0);
  return counts;
}

std::uint64_t sum_of(const ElementCounts& counts) {
  return std::accumulate(counts.begin(), counts.end(), std::uint64_t{0});
}

std::uint64_t hash_of(const ElementCounts& counts) {
  std::uint64_t hash = 0;
  for (const std::uint64_t count : counts) hash = detail::mix64(hash + count + 1);
  return hash;
}

std::vector<std::uint64_t> if_uneven(const ElementCounts& counts) {
  if (std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end()) return {};
  return {counts.begin(), counts.end()};
}

// Only the list form shows the splits, and even there a rank knows only its own.
void add_sizes_of_all_to_all(Announcement& call, const ElementCounts& in, const ElementCounts& out,
                             int size) {
  call.in_total = sum_of(in);
  call.out_total = sum_of(out);
  call.has_unknown_splits = std::ssize(in) != size || std::ssize(out) != size;
  if (call.has_unknown_splits) {
    call.count = call.in_total / size;
    return;
  }
  call.count = std::ranges::max(in);
  call.in_splits = if_uneven(in);
  call.out_splits = if_uneven(out);
}

// `own` is the side that has only this rank's part. Several tensors there are a coalesced call,
// which counts as one with the sum of their elements.
void add_sizes(Announcement& call, const ElementCounts& own, const ElementCounts& other, int rank,
               int size) {
  const detail::Signature signature = call.signature;
  const bool has_part_for_each =
      input_is_per_peer(signature.op) || output_is_per_peer(signature.op);
  const bool is_listed =
      has_part_for_each && !has_root(signature.op) && own.size() == 1 && std::ssize(other) == size;
  std::vector<std::uint64_t> splits = is_listed ? if_uneven(other) : std::vector<std::uint64_t>();
  const std::uint64_t own_total = sum_of(own);
  call.count = splits.empty() ? own_total : std::ranges::max(splits);
  call.sizes = hash_of(splits.empty() ? own : other);

  std::uint64_t other_total = has_part_for_each ? sum_of(other) : own_total;
  const bool has_one_side =
      is_transfer(signature.op) || (signature.op == Op::kReduce && signature.root != rank);
  if (has_one_side) other_total = 0;
  const bool own_is_output = input_is_per_peer(signature.op) || signature.op == Op::kRecv;
  call.in_total = own_is_output ? other_total : own_total;
  call.out_total = own_is_output ? own_total : other_total;
  (own_is_output ? call.in_splits : call.out_splits) = std::move(splits);
}

}  // namespace

void add_splits(Announcement& call, const std::vector<std::uint64_t>& in,
                const std::vector<std::uint64_t>& out, int size) {
  if (std::ssize(in) != size || std::ssize(out) != size) return;
  add_sizes_of_all_to_all(call, {in.begin(), in.end()}, {out.begin(), out.end()}, size);
  for (int peer = 0; peer < size; ++peer) call.counts.push_back({in[peer], out[peer]});
}

Announcement announcement_of(const HookedCall& hooked, int rank, int size) {
  const Op op = hooked.op;
  Announcement call;
  call.signature = {.op = op,
                    .flags = detail::Signature::kWatched,
                    .root = has_root(op) || is_transfer(op) ? hooked.root : 0};
  const bool own_is_output = op == Op::kReduceScatter || op == Op::kScatter || op == Op::kRecv;
  const std::vector<at::Tensor>& own = own_is_output ? hooked.outputs : hooked.inputs;
  const std::vector<at::Tensor>& other = own_is_output ? hooked.inputs : hooked.outputs;
  if (op == Op::kBarrier || own.empty()) return call;
  call.signature.dtype = dtype_of(own[0]);
  if (op == Op::kAllToAll) {
    add_sizes_of_all_to_all(call, counts_of(own), counts_of(other), size);
    return call;
  }
  for (std::size_t i = 1; i < own.size(); ++i) {
    call.dtypes = detail::mix64(call.dtypes + 1 + static_cast<std::uint64_t>(own[i].scalar_type()));
  }
  add_sizes(call, counts_of(own), counts_of(other), rank, size);
  return call;
}

}  // namespace stretto::adapter
