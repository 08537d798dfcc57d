#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/dtype.h"
#include "call/site.h"
#include "stretto/error.h"
#include "stretto/export.h"
#include "stretto/group.h"

namespace stretto::detail {

enum class Op : std::uint8_t {
  kBarrier,
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kScatter,
  kGather,
  kAllGather,
  kAllToAll,
  kSend,
  kRecv,
};

constexpr bool reduces(Op op) {
  return op == Op::kAllReduce || op == Op::kReduce || op == Op::kReduceScatter;
}
constexpr bool from_root(Op op) { return op == Op::kBroadcast || op == Op::kScatter; }
constexpr bool to_root(Op op) { return op == Op::kReduce || op == Op::kGather; }
constexpr bool has_root(Op op) { return from_root(op) || to_root(op); }
constexpr bool is_transfer(Op op) { return op == Op::kSend || op == Op::kRecv; }
// Whether a rank sends each peer a different segment of its input.
constexpr bool input_is_per_peer(Op op) {
  return op == Op::kReduceScatter || op == Op::kScatter || op == Op::kAllToAll;
}
// Whether a rank's output has a segment for each peer.
constexpr bool output_is_per_peer(Op op) {
  return op == Op::kGather || op == Op::kAllGather || op == Op::kAllToAll;
}

// Whether the ranks' counts may differ. A count is a rank's longest segment, and in these
// operations a rank may see only some of the segments.
constexpr bool counts_vary(Op op) {
  return op == Op::kAllToAll || op == Op::kGather || op == Op::kScatter;
}

// All ranks must agree on a call's signature and count. The signature is compared as one word.
struct alignas(8) Signature {
  enum Flags : std::uint8_t {
    kMoreFollow = 1,  // Another part of the same call comes next.
    kSparse = 2,      // A part of a sparse all-reduce.
    // The values 4 and 8 are taken: records of version 1 have them for calls on a GPU.
    kWatched = 16,    // Another backend carries the call, and its tag is unknown.
    kForwarded = 32,  // With kWatched: Stretto has passed the call on, and so knows its reduction.
  };

  Op op = Op::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp reduction = ReduceOp::kSum;
  std::uint8_t flags = 0;
  std::int32_t root = 0;  // The peer, for send and receive.

  bool knows_reduction() const { return (flags & (kWatched | kForwarded)) != kWatched; }
  std::uint64_t word() const { return std::bit_cast<std::uint64_t>(*this); }
};

// Whether a collective moves any data from `sender` to `receiver`.
constexpr bool flows(Signature signature, int sender, int receiver) {
  if (from_root(signature.op)) return sender == signature.root;
  return !to_root(signature.op) || receiver == signature.root;
}

struct Segment {
  std::byte* data = nullptr;
  std::size_t count = 0;
};

// A call's input or output: one segment, or one for each rank. It owns nothing, so that making a
// Call is a few stores. An input is never written to.
struct BufferList {
  static BufferList single(const void* data, std::size_t count) { return strided(data, count, 0); }
  static BufferList strided(const void* data, std::size_t count_each, std::size_t stride_bytes) {
    return {static_cast<std::byte*>(const_cast<void*>(data)), count_each, stride_bytes, nullptr};
  }
  STRETTO_API static BufferList listed(const std::vector<Segment>& segments);

  Segment at(int rank) const {
    return segments != nullptr ? segments[rank] : Segment{data + rank * stride_bytes, count};
  }

  std::byte* data = nullptr;
  std::size_t count = 0;  // The elements of the longest segment.
  std::size_t stride_bytes = 0;
  const Segment* segments = nullptr;
};

// Lets a call notice that the program has freed one of its buffers while it was in flight.
class STRETTO_API BufferGuard {
 public:
  virtual ~BufferGuard() = default;
  // Throws if a buffer is gone. Any thread may call it.
  virtual void check() const = 0;
};

// For code that touches a call's buffers outside of the call's own steps. If one is gone, the call
// must fail at its next step, and not here. Buffers without a guard count as intact.
inline bool buffers_are_intact(const BufferGuard* guard) {
  try {
    if (guard != nullptr) guard->check();
    return true;
  } catch (const Error&) {
    return false;
  }
}

// One rank's view of a collective, a send or a receive. An input or output that this rank does not
// have stays empty.
struct Call {
  Call() = default;
  // Without this constructor, the compiler would first zero the whole struct, with an instruction
  // that is slow to start.
  explicit Call(Signature signature, const BufferList& in = {}, const BufferList& out = {})
      : signature(signature), in(in), out(out) {}

  // The size of a send or a receive.
  std::size_t bytes_moved() const {
    return std::max(in.count, out.count) * size_of(signature.dtype);
  }

  // Protocols call it before each step that touches the buffers.
  void check_buffers() const {
    if (guard != nullptr) guard->check();
  }

  Signature signature;
  BufferList in;
  BufferList out;
  const std::byte* residual = nullptr;
  const BufferGuard* guard = nullptr;
  double factor = 1;
  int tag = 0;
  mutable Site site;                // The C++ API or the adapter sets it.
  bool queued = false;              // The call may start well after it was issued.
  mutable std::uint64_t entry = 0;  // The call's position in the record's file, plus one.
  Duration timeout = {};            // Zero means the group's.
};

// A copy of a Call that owns its lists of segments.
struct STRETTO_API OwnedCall {
  OwnedCall(const Call& original, int size);
  OwnedCall(const OwnedCall&) = delete;
  OwnedCall& operator=(const OwnedCall&) = delete;

  Call call;
  std::vector<Segment> in_segments;
  std::vector<Segment> out_segments;
};

// The Calls that one asynchronous call of the program's consists of: usually one, but several for
// a coalesced or sparse all-reduce. It owns their buffers, and is destroyed on a thread of the
// program's.
class STRETTO_API CallSequence {
 public:
  virtual ~CallSequence() = default;

  // Returns the next Call, or null at the end. It is called on any thread, when the sequence's turn
  // comes and again after each Call has finished, the last one too. It may compute, for instance to
  // pack inputs or unpack outputs, but must not wait for anything.
  virtual const Call* next() = 0;
  // What state machines call in place of `next`.
  const Call* next_with_site() {
    const Call* call = next();
    if (call != nullptr) call->site = site;
    return call;
  }

  // The Calls that `next` is going to return, if their buffers are valid already and none of them
  // depends on an earlier one's result. They may then be run together with the present one. All
  // have the same guard. Before the first `next`, it may be asked only if `only_lists_calls`.
  virtual std::span<const Call> upcoming() const { return {}; }
  // Whether `upcoming` lists all that is left of its work, because `next` computes nothing.
  virtual bool only_lists_calls() const { return false; }

  // The first Call, which is written to the record at issue. Its buffers may not be valid yet.
  virtual const Call* first() const { return nullptr; }
  // The scheduler calls it once, when the sequence has finished or failed.
  virtual void ended(const std::optional<Error>& /*error*/, int /*source*/) {}

  std::uint64_t entry = 0;  // Call::entry of the first Call.
  Site site;                // Where the program issued it.
};

class SingleCall final : public CallSequence {
 public:
  SingleCall(const Call& call, int size, std::shared_ptr<const void> owner)
      : owned_(call, size), owner_(std::move(owner)) {
    owned_.call.queued = true;
    site = call.site;
  }

  const Call* first() const override { return &owned_.call; }
  const Call* next() override { return std::exchange(started_, true) ? nullptr : &owned_.call; }
  std::span<const Call> upcoming() const override { return {&owned_.call, started_ ? 0U : 1U}; }
  bool only_lists_calls() const override { return true; }

 private:
  OwnedCall owned_;
  std::shared_ptr<const void> owner_;
  bool started_ = false;
};

// The name in torch.distributed.
STRETTO_API std::string_view name_of(Op op);

// "all_reduce(float32[300], sum)".
std::string describe(Signature signature, std::size_t count, int tag = 0);

[[noreturn]] STRETTO_API void reject_invalid(const Call& call, int size);
[[noreturn]] STRETTO_API void reject_rank(Op op, std::int64_t rank, int size);

// Throws kInvalidArgument unless the root, peer, tag and reduction make sense in a group this size.
inline void validate(const Call& call, int size) {
  const Signature& signature = call.signature;
  const int lowest = signature.op == Op::kRecv ? kAnySource : 0;
  if (signature.root < lowest || signature.root >= size || call.tag < 0 ||
      (reduces(signature.op) && !can_reduce(signature.dtype, signature.reduction))) {
    reject_invalid(call, size);
  }
}

}  // namespace stretto::detail
