// Large reductions, broadcasts and all-gathers across hosts. The message is cut into chunks, and
// each chunk has an owner. A chunk goes through three stages: it is reduced on each host and sent
// to its owner; the owner reduces the hosts' parts and sends the result out; and each host
// broadcasts the result among its ranks. So a chunk enters and leaves each host at most once in
// each direction. Owners and delegates rotate, which spreads the traffic and the work. The stages
// of successive chunks run a fixed distance apart, so that copying overlaps sending, and so that a
// host's ranks make their local calls in one order.

#include "coll/hier/hierarchical_collective.h"
#include "coll/hier/staged_reduction.h"

namespace stretto::detail {
namespace {

constexpr int kEveryRank = -1;
// With many hosts a chunk may be as small as Tuning::min_chunk divided by this. Smaller messages
// would be mostly overhead.
constexpr std::size_t kMaxSplits = 16;

struct Chunk {
  int sender;  // kEveryRank means that all ranks' inputs are reduced.
  int owner;
  int receiver;
  std::size_t turn;
  int segment;
  std::size_t first;  // The first element's index within the segment.
  std::size_t count;
  NetBuffer held = {};
};

class ChunkedPipeline {
 public:
  explicit ChunkedPipeline(HierarchicalCollective& self)
      : self_(self),
        group_(self.group()),
        topology_(group_.topology()),
        call_(self.call()),
        reduction_(call_, group_.size()),
        lag_(std::max(8, 2 * topology_.hosts())) {
    const Op op = call_.signature.op;
    const std::size_t hosts = topology_.hosts();
    const BufferList& whole = reduces(op) ? call_.in : call_.out;
    const Tuning& tuning = self.tuning();
    const std::size_t longest =
        std::clamp(tuning.in_flight / (2 * lag_), tuning.min_chunk, tuning.max_chunk);
    // Every owner gets as many chunks as any other.
    const std::size_t share = divide_up(
        self.bytes(whole.count), input_is_per_peer(op) || output_is_per_peer(op) ? 1 : hosts);
    const std::size_t even = divide_up(share, std::max<std::size_t>(divide_up(share, longest), 1));
    // An owner's link carries its chunk once for each other host, so more hosts want more owners.
    const std::size_t least = divide_up(tuning.min_chunk, std::min(hosts - 1, kMaxSplits));
    const std::size_t step = divide_up(std::max(even, least), self.bytes(1));
    for (std::size_t first = 0; first < whole.count; first += step) {
      if (input_is_per_peer(op) || output_is_per_peer(op)) {
        add_segments(whole, first, step);
      } else {
        add_part(first, std::min(step, whole.count - first));
      }
    }
  }

  Coroutine run() {
    const std::size_t chunks = chunks_.size();
    for (std::size_t i = 0; i < chunks + 2 * lag_; ++i) {
      if (i < chunks) co_await reduce_on_host(i);
      if (i >= lag_ && i < chunks + lag_) co_await reduce_at_owner(i - lag_);
      if (i >= 2 * lag_) co_await broadcast_on_host(i - 2 * lag_);
      if (i < chunks + lag_) co_await self_.until_unsent(2 * lag_);
    }
  }

 private:
  using Phase = HierarchicalCollective::Phase;

  // Adds a chunk of each rank's segment, with the hosts taking turns.
  void add_segments(const BufferList& list, std::size_t first, std::size_t step) {
    const bool gathers = output_is_per_peer(call_.signature.op);
    for (std::size_t local_rank = 0, seen = 0; std::cmp_less(seen, group_.size()); ++local_rank) {
      for (int host = 0; host < topology_.hosts(); ++host) {
        if (local_rank >= topology_.members(host).size()) continue;
        ++seen;
        const int rank = topology_.members(host)[local_rank];
        if (first >= list.at(rank).count) continue;
        chunks_.push_back({gathers ? rank : kEveryRank, rank, gathers ? kEveryRank : rank,
                           local_rank, rank, first, std::min(step, list.at(rank).count - first)});
      }
    }
  }

  // Adds a chunk of a message that has one segment. The root's host owns no chunks, because its
  // link is busy enough.
  void add_part(std::size_t first, std::size_t count) {
    const auto [op, dtype, reduction, flags, root] = call_.signature;
    const std::size_t owners = topology_.hosts() - (op == Op::kAllReduce ? 0 : 1);
    const std::size_t turn = chunks_.size() / owners;
    const int host = static_cast<int>((topology_.host_of(root) + 1 + chunks_.size() % owners) %
                                      topology_.hosts());
    const int owner = op == Op::kReduce && owners == 1 ? root : topology_.delegate(host, turn);
    chunks_.push_back({op == Op::kBroadcast ? root : kEveryRank, owner,
                       op == Op::kReduce ? root : kEveryRank, turn, 0, first, count});
  }

  int delegate(const Chunk& chunk, int host) const {
    for (const int rank : {chunk.owner, chunk.sender}) {
      if (rank != kEveryRank && topology_.host_of(rank) == host) return rank;
    }
    return topology_.delegate(host, chunk.turn);
  }

  const std::byte* input(const Chunk& chunk) const {
    return call_.in.at(chunk.segment).data + self_.bytes(chunk.first);
  }
  std::byte* output(const Chunk& chunk) const {
    return call_.out.at(chunk.segment).data + self_.bytes(chunk.first);
  }

  Coroutine reduce_on_host(std::size_t index) {
    Chunk& chunk = chunks_[index];
    const std::size_t bytes = self_.bytes(chunk.count);
    const int collector =
        chunk.sender == kEveryRank ? delegate(chunk, group_.host()) : chunk.sender;
    const bool collects_here = collector == group_.rank();
    const bool raw = reduction_.needs_all_inputs();
    if (collects_here) chunk.held = NetBuffer(bytes * (raw ? group_.local_ranks().size() : 1));
    if (chunk.sender != kEveryRank || (raw && group_.local_ranks().size() == 1)) {
      if (collects_here) chunk.held.put(0, input(chunk), bytes);
    } else if (group_.local_ranks().size() == 1) {
      reduction_.begin(chunk.held.data(), input(chunk), chunk.count);
    } else {
      const Reduction first = raw ? Reduction() : reduction_.first();
      Call local({raw ? Op::kGather : Op::kReduce, call_.signature.dtype, first.op, 0,
                  topology_.local_rank_of(collector)},
                 BufferList::single(input(chunk), chunk.count));
      if (collects_here)
        local.out = BufferList::strided(chunk.held.data(), chunk.count, raw ? bytes : 0);
      local.factor = first.factor;
      co_await self_.on_host(local);
    }
    if (collects_here && chunk.owner != group_.rank()) {
      self_.send(chunk.owner, self_.key(Phase::kToOwner, index), std::exchange(chunk.held, {}));
    }
  }

  Coroutine reduce_at_owner(std::size_t index) {
    Chunk& chunk = chunks_[index];
    if (chunk.owner != group_.rank()) co_return;
    const MatchKey key = self_.key(Phase::kToOwner, index);
    if (chunk.sender == kEveryRank) {
      std::vector<NetBuffer> parts(topology_.hosts(), chunk.held);
      std::vector<const std::byte*> sources;
      for (int host = 0; host < topology_.hosts(); ++host) {
        if (host != group_.host()) co_await self_.receive(delegate(chunk, host), key, parts[host]);
        for (std::size_t at = 0; at < parts[host].bytes(); at += self_.bytes(chunk.count))
          sources.push_back(parts[host].data() + at);
      }
      if (reduction_.needs_all_inputs()) chunk.held = NetBuffer(self_.bytes(chunk.count));
      reduction_.combine(chunk.held.data(), sources, chunk.count, true);
    } else if (chunk.sender != group_.rank()) {
      co_await self_.receive(chunk.sender, key, chunk.held);
    }
    const MatchKey onward = self_.key(Phase::kFromOwner, index);
    if (chunk.receiver != kEveryRank && chunk.receiver != group_.rank())
      self_.send(chunk.receiver, onward, chunk.held);
    for (int step = 1; step < topology_.hosts() && chunk.receiver == kEveryRank; ++step) {
      const int rank = delegate(chunk, (group_.host() + step) % topology_.hosts());
      if (rank != chunk.sender) self_.send(rank, onward, chunk.held);
    }
  }

  Coroutine broadcast_on_host(std::size_t index) {
    co_await self_.ensure_checked();  // This stage writes the output.
    Chunk& chunk = chunks_[index];
    NetBuffer held = std::exchange(chunk.held, {});
    const std::size_t bytes = self_.bytes(chunk.count);
    const int holder =
        chunk.receiver == kEveryRank ? delegate(chunk, group_.host()) : chunk.receiver;
    const bool holds = holder == group_.rank();
    if (holds && holder != chunk.owner && holder != chunk.sender) {
      const MatchKey key = self_.key(Phase::kFromOwner, index);
      co_await self_.receive(chunk.owner, key, held);
    }
    if (!holds && chunk.receiver != kEveryRank) co_return;
    const bool adds = call_.residual != nullptr;
    if (!holds && adds) held = NetBuffer(bytes);
    const std::byte* result = holds && holder == chunk.sender ? input(chunk) : held.data();
    if (chunk.receiver == kEveryRank && group_.local_ranks().size() > 1) {
      const BufferList list = BufferList::single(holds || adds ? result : output(chunk), bytes);
      const Call local({.op = Op::kBroadcast, .root = topology_.local_rank_of(holder)}, list, list);
      co_await self_.on_host(local);
    }
    if (adds) {
      reduction_.deliver(result, chunk.first, chunk.count);
    } else if (holds && result != output(chunk)) {
      std::memcpy(output(chunk), result, bytes);
    }
  }

  HierarchicalCollective& self_;
  const GroupState& group_;
  const Topology& topology_;
  const Call& call_;
  StagedReduction reduction_;
  std::size_t lag_;  // How many chunks each stage is behind the one before.
  std::vector<Chunk> chunks_;
};

}  // namespace

Coroutine chunked_pipeline(HierarchicalCollective& collective) {
  ChunkedPipeline algorithm(collective);
  co_await algorithm.run();
}

}  // namespace stretto::detail
