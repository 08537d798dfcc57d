#pragma once

// The all-reduce kernel, for any Machine: a GPU, or CPU threads under ThreadSanitizer. It uses no
// built-in of CUDA's.
//
// Block b of each rank works only with block b of the others, in rounds that are numbered by an
// epoch in device memory. Each block has a staging buffer, its lane, with one half for even epochs
// and one for odd ones. In a round its threads copy their input into that epoch's half, and meet at
// the block's barrier. Then one thread for each peer stores the round's number into that peer's
// flag with release, and loads its own flag with acquire until it is at least that; a second
// barrier passes this on to all threads, which may now read every peer's half. A half is written
// again two rounds later, and by then every peer has signalled the round between, which it does
// only after all its threads have finished reading this one. So there is no barrier at the end. In
// two-shot each rank sums one shard into its own half, where no peer reads input, and a second
// signal releases those sums.

#include "cuda/formats.h"
#include "cuda/region.h"

namespace stretto::detail::cuda {

template <class Machine, class Format>
class AllReduceBlock {
 public:
  STRETTO_KERNEL AllReduceBlock(Machine& machine, const AllReduceArgs& args)
      : machine_(machine),
        args_(args),
        own_(*args.regions[args.rank]),
        block_(machine.block()),
        epoch_(own_.epochs[block_]) {}

  STRETTO_KERNEL void run() {
    const std::uint64_t vectors = (args_.count + kItems - 1) / kItems;
    const std::uint64_t share = (vectors + machine_.blocks() - 1) / machine_.blocks();
    const std::uint64_t end = least(vectors, (block_ + 1) * share);
    bool fine = epoch_ != Region::kDead;
    for (std::uint64_t first = block_ * share; first < end; first += args_.lane_vectors) {
      const auto count = static_cast<std::uint32_t>(least(end - first, args_.lane_vectors));
      fine = fine && round(first, count);
      // The program may use the output before the host has seen the failure.
      for (std::uint32_t i = machine_.thread(); i < count && !fine; i += machine_.threads()) {
        store(first + i, {{~0U, ~0U, ~0U, ~0U}});
      }
    }
    machine_.sync_any(false);
    if (machine_.thread() == 0) own_.epochs[block_] = fine ? epoch_ : Region::kDead;
  }

 private:
  using Bits = typename Format::Bits;
  static constexpr int kItems = sizeof(Vector) / sizeof(Bits);
  static constexpr int kItemBits = 8 * sizeof(Bits);
  static constexpr int kPollsPerCheck = 1024;

  static STRETTO_KERNEL std::uint64_t least(std::uint64_t a, std::uint64_t b) {
    return a < b ? a : b;
  }

  static STRETTO_KERNEL std::uint32_t item(const Vector& vector, int i) {
    return static_cast<Bits>(vector.words[i * kItemBits / 32] >> i * kItemBits % 32);
  }

  static STRETTO_KERNEL void put(Vector& zeros, int i, std::uint32_t bits) {
    zeros.words[i * kItemBits / 32] |= bits << i * kItemBits % 32;
  }

  STRETTO_KERNEL bool is_whole(const std::byte* data, std::uint64_t index) const {
    return reinterpret_cast<std::uintptr_t>(data) % sizeof(Vector) == 0 &&
           (index + 1) * kItems <= args_.count;
  }

  STRETTO_KERNEL Vector load(const std::byte* data, std::uint64_t index) const {
    if (is_whole(data, index)) return reinterpret_cast<const Vector*>(data)[index];
    Vector vector = {};
    STRETTO_UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (index * kItems + i < args_.count)
        put(vector, i, reinterpret_cast<const Bits*>(data)[index * kItems + i]);
    }
    return vector;
  }

  STRETTO_KERNEL void store(std::uint64_t index, const Vector& vector) const {
    if (is_whole(args_.out, index)) {
      reinterpret_cast<Vector*>(args_.out)[index] = vector;
      return;
    }
    STRETTO_UNROLL
    for (int i = 0; i < kItems; ++i) {
      if (index * kItems + i < args_.count)
        reinterpret_cast<Bits*>(args_.out)[index * kItems + i] = static_cast<Bits>(item(vector, i));
    }
  }

  STRETTO_KERNEL Vector* half_of(int rank) const {
    return reinterpret_cast<Vector*>(args_.regions[rank] + 1) +
           (std::uint64_t{2} * block_ + epoch_ % 2) * args_.lane_vectors;
  }

  // Sums one vector over the ranks, in rank order, and rounds once. All loads are issued before the
  // first is used.
  STRETTO_KERNEL Vector sum(std::uint32_t index) const {
    Vector parts[kMaxPeers] = {};  // NOLINT(modernize-avoid-c-arrays)
    STRETTO_UNROLL
    for (int rank = 0; rank < kMaxPeers; ++rank) {
      if (rank < args_.size) parts[rank] = half_of(rank)[index];
    }
    Vector result = {};
    STRETTO_UNROLL
    for (int i = 0; i < kItems; ++i) {
      float total = Format::widen(item(parts[0], i));
      STRETTO_UNROLL
      for (int rank = 1; rank < kMaxPeers; ++rank) {
        if (rank < args_.size) total += Format::widen(item(parts[rank], i));
      }
      put(result, i, Format::narrow(total));
    }
    return result;
  }

  STRETTO_KERNEL void finish(std::uint64_t index, const Vector total) const {
    if (args_.residual == nullptr) return store(index, total);
    const Vector residual = load(args_.residual, index);
    Vector result = {};
    STRETTO_UNROLL
    for (int i = 0; i < kItems; ++i)
      put(result, i,
          Format::narrow(Format::widen(item(total, i)) + Format::widen(item(residual, i))));
    store(index, result);
  }

  STRETTO_KERNEL bool round(std::uint64_t first, std::uint32_t count) {
    ++epoch_;
    const std::uint32_t thread = machine_.thread();
    const std::uint32_t threads = machine_.threads();
    Vector* const own = half_of(args_.rank);
    for (std::uint32_t i = thread; i < count; i += threads) own[i] = load(args_.in, first + i);
    if (!meet(0)) return false;
    if (!args_.two_shot) {
      for (std::uint32_t i = thread; i < count; i += threads) finish(first + i, sum(i));
      return true;
    }
    const std::uint32_t shard = (count + args_.size - 1) / args_.size;
    for (std::uint32_t i = args_.rank * shard + thread; i < least(count, (args_.rank + 1) * shard);
         i += threads)
      own[i] = sum(i);
    if (!meet(1)) return false;
    for (std::uint32_t i = thread; i < count; i += threads)
      finish(first + i, half_of(static_cast<int>(i / shard))[i]);
    return true;
  }

  // Signals all peers and waits for their signals. It returns false, in all threads of the block,
  // if the launch has been aborted, has timed out or differs from a peer's.
  STRETTO_KERNEL bool meet(int phase) {
    machine_.sync_any(false);
    const int peer = static_cast<int>(machine_.thread());
    Status trouble = Status::kFine;
    if (peer < args_.size && peer != args_.rank) {
      const std::uint64_t claim = args_.count << 2 | static_cast<std::uint64_t>(args_.element);
      Region& theirs = *args_.regions[peer];
      if (phase == 0) theirs.claims[epoch_ % 2][block_][args_.rank] = claim;
      machine_.store_release(theirs.flags[block_][args_.rank], 2 * epoch_ + phase);
      trouble = await(own_.flags[block_][peer], 2 * epoch_ + phase);
      if (trouble == Status::kFine && own_.claims[epoch_ % 2][block_][peer] != claim)
        trouble = Status::kMismatch;
      if (trouble > Status::kAborted)
        machine_.store_relaxed(*args_.status, peer << 8 | static_cast<int>(trouble));
    }
    return !machine_.sync_any(trouble != Status::kFine);
  }

  STRETTO_KERNEL Status await(std::uint64_t& flag, std::uint64_t value) const {
    const std::uint64_t start = machine_.nanoseconds();
    for (std::uint32_t polls = 1; machine_.load_acquire(flag) < value; ++polls) {
      machine_.pause();
      if (polls % kPollsPerCheck != 0) continue;
      if (machine_.load_relaxed(*args_.status) != 0) return Status::kAborted;
      if (machine_.nanoseconds() - start > args_.timeout_nanoseconds) return Status::kTimedOut;
    }
    return Status::kFine;
  }

  Machine& machine_;
  const AllReduceArgs& args_;
  Region& own_;
  std::uint32_t block_;
  std::uint64_t epoch_;
};

// A block needs at least as many threads as there are ranks.
template <class Machine>
STRETTO_KERNEL void all_reduce_body(Machine& machine, const AllReduceArgs& args) {
  if (args.element == Element::kFloat32) AllReduceBlock<Machine, Float32>(machine, args).run();
  if (args.element == Element::kFloat16) AllReduceBlock<Machine, Float16>(machine, args).run();
  if (args.element == Element::kBFloat16) AllReduceBlock<Machine, BFloat16>(machine, args).run();
}

}  // namespace stretto::detail::cuda
