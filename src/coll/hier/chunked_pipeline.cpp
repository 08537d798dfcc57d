// Large reductions, broadcasts and all-gathers across hosts. The message is cut into chunks, and
// each chunk has an owner. A chunk goes through three stages: it is reduced on each host and sent
// to its owner; the owner reduces the hosts' parts and sends the result out; and each host
// broadcasts the result among its ranks. So a chunk enters and leaves each host at most once in
// each direction. Owners and delegates rotate, which spreads the traffic and the work. The stages
// of successive chunks run a fixed distance apart, so that copying overlaps sending, and so that a
// host's ranks make their local calls in one order.
//
// A chunk is sent from the input, and received into the output, wherever it needs no other buffer.
// In place, a result replaces an input that may have been sent from. The result has been computed
// from that input, so the engine has finished reading it by then.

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
  int receiver;      // kEveryRank means that all ranks get the result.
  std::size_t turn;  // For Topology::delegate.
  int segment;
  std::size_t first;    // The first element's index within the segment.
  std::size_t count;    // Zero where a segment is shorter than the others.
  NetBuffer held = {};  // What this rank has of the chunk between two stages.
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
    std::size_t longest =
        std::clamp(tuning.in_flight / (2 * lag_), tuning.min_chunk / kMaxSplits, tuning.max_chunk);
    // If a message holds the inputs of all of a host's ranks, a chunk must be that much shorter.
    if (reduction_.needs_all_inputs()) longest = divide_up(longest * hosts, group_.size());
    // Every owner gets as many chunks as any other.
    const std::size_t share = divide_up(
        self.bytes(whole.count), input_is_per_peer(op) || output_is_per_peer(op) ? 1 : hosts);
    const std::size_t even = divide_up(share, std::max<std::size_t>(divide_up(share, longest), 1));
    // An owner's link carries its chunk once for each other host. So with more hosts the smallest
    // chunk is shorter, which spreads a message over more owners.
    const std::size_t least = divide_up(tuning.min_chunk, std::min(hosts - 1, kMaxSplits));
    const std::size_t step = divide_up(std::min(std::max(even, least), longest), self.bytes(1));
    for (std::size_t first = 0; first < whole.count; first += step) {
      if (input_is_per_peer(op) || output_is_per_peer(op)) {
        add_segments(whole, first, step);
      } else {
        add_part(first, std::min(step, whole.count - first));
      }
    }
  }

  Coroutine run() {
    self_.set_credit_window(credit_window());
    const std::size_t chunks = chunks_.size();
    const auto is_due = [&](std::size_t behind) {
      return iteration_ >= behind && iteration_ - behind < chunks &&
             chunks_[iteration_ - behind].count > 0;
    };
    for (; iteration_ < chunks + 2 * lag_; ++iteration_) {
      post_outputs();
      if (is_due(0)) co_await reduce_on_host(iteration_);
      if (is_due(lag_)) co_await reduce_at_owner(iteration_ - lag_);
      if (is_due(2 * lag_)) co_await broadcast_on_host(iteration_ - 2 * lag_);
    }
  }

 private:
  using Phase = HierarchicalCollective::Phase;

  // A chunk is taken `lag_` iterations after it is sent. In that time one rank sends another its
  // parts of the chunks that the other owns, and the results of those that it owns itself.
  std::size_t credit_window() const {
    const Op op = call_.signature.op;
    const bool has_segments = input_is_per_peer(op) || output_is_per_peer(op);
    const std::size_t owned = divide_up(lag_ + 1, has_segments ? group_.size() : owning_hosts());
    return op == Op::kAllReduce ? 2 * owned : owned;
  }

  // The root's host owns no chunks, because its link is busy enough.
  std::size_t owning_hosts() const {
    return topology_.hosts() - (call_.signature.op == Op::kAllReduce ? 0 : 1);
  }

  // Adds a chunk of each rank's segment, with the hosts taking turns.
  void add_segments(const BufferList& list, std::size_t first, std::size_t step) {
    const bool gathers = output_is_per_peer(call_.signature.op);
    for (std::size_t local_rank = 0, seen = 0; std::cmp_less(seen, group_.size()); ++local_rank) {
      for (int host = 0; host < topology_.hosts(); ++host) {
        if (local_rank >= topology_.members(host).size()) continue;
        ++seen;
        const int rank = topology_.members(host)[local_rank];
        const std::size_t rest = list.at(rank).count - std::min(first, list.at(rank).count);
        chunks_.push_back({gathers ? rank : kEveryRank, rank, gathers ? kEveryRank : rank,
                           local_rank, rank, first, std::min(step, rest)});
      }
    }
  }

  // Adds a chunk of a message that has one segment.
  void add_part(std::size_t first, std::size_t count) {
    const auto [op, dtype, reduction, flags, root] = call_.signature;
    const std::size_t owners = owning_hosts();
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
  std::span<std::byte> output(const Chunk& chunk) const {
    return {call_.out.at(chunk.segment).data + self_.bytes(chunk.first), self_.bytes(chunk.count)};
  }

  // The rank of this host that gets the chunk's result first.
  int holder(const Chunk& chunk) const {
    return chunk.receiver == kEveryRank ? delegate(chunk, group_.host()) : chunk.receiver;
  }
  // Whether this rank keeps the chunk's result in its output, and so needs no buffer for it.
  bool holds_in_output(const Chunk& chunk) const {
    return holder(chunk) == group_.rank() && call_.residual == nullptr;
  }

  // From whom, and with which key, the chunk's result reaches this rank over the network.
  std::optional<std::pair<int, MatchKey>> source_of_result(std::size_t index) const {
    const Chunk& chunk = chunks_[index];
    const int rank = group_.rank();
    if (holder(chunk) != rank || chunk.sender == rank) return std::nullopt;
    if (chunk.owner != rank) return std::pair(chunk.owner, self_.key(Phase::kFromOwner, index));
    if (chunk.sender == kEveryRank) return std::nullopt;
    return std::pair(chunk.sender, self_.key(Phase::kToOwner, index));
  }

  // Posts the outputs as far ahead as the credits let a sender get.
  void post_outputs() {
    if (!self_.has_begun_handshake() || call_.residual != nullptr) return;
    for (; posted_ < std::min(iteration_ + 4 * lag_, chunks_.size()); ++posted_) {
      if (const auto source = source_of_result(posted_)) {
        self_.post(source->first, source->second, output(chunks_[posted_]));
      }
    }
  }

  // Does nothing unless the result comes over the network.
  Coroutine receive_result(std::size_t index) {
    Chunk& chunk = chunks_[index];
    const auto source = source_of_result(index);
    if (!source) co_return;
    if (!holds_in_output(chunk)) {
      co_await self_.receive_chunk(source->first, source->second, chunk.held);
      co_return;
    }
    co_await self_.finish_handshake();
    post_outputs();
    co_await self_.receive_chunk_into(source->first, source->second, output(chunk));
    chunk.held = NetBuffer::borrowing(output(chunk).data(), output(chunk).size());
  }

  Coroutine reduce_on_host(std::size_t index) {
    Chunk& chunk = chunks_[index];
    const std::size_t bytes = self_.bytes(chunk.count);
    const int collector =
        chunk.sender == kEveryRank ? delegate(chunk, group_.host()) : chunk.sender;
    const bool collects_here = collector == group_.rank();
    const bool raw = reduction_.needs_all_inputs();
    const bool is_alone = group_.local_ranks().size() == 1;
    if (chunk.sender != kEveryRank || (is_alone && !reduction_.scales_inputs())) {
      if (collects_here) chunk.held = NetBuffer::borrowing(input(chunk), bytes);
    } else if (is_alone) {
      chunk.held = self_.allocate(bytes);
      reduction_.begin(chunk.held.data(), input(chunk), chunk.count);
    } else {
      const Reduction first = raw ? Reduction() : reduction_.first();
      Call local({raw ? Op::kGather : Op::kReduce, call_.signature.dtype, first.op, 0,
                  topology_.local_rank_of(collector)},
                 BufferList::single(input(chunk), chunk.count));
      if (collects_here) {
        chunk.held = self_.allocate(bytes * (raw ? group_.local_ranks().size() : 1));
        local.out = BufferList::strided(chunk.held.data(), chunk.count, raw ? bytes : 0);
      }
      local.factor = first.factor;
      co_await self_.on_host(local);
    }
    if (collects_here && chunk.owner != group_.rank()) {
      co_await self_.send_chunk(chunk.owner, self_.key(Phase::kToOwner, index), chunk.held);
      chunk.held = {};
    }
  }

  Coroutine reduce_at_owner(std::size_t index) {
    Chunk& chunk = chunks_[index];
    if (chunk.owner != group_.rank()) co_return;
    if (chunk.sender == kEveryRank) {
      const MatchKey key = self_.key(Phase::kToOwner, index);
      const std::size_t bytes = self_.bytes(chunk.count);
      std::vector<NetBuffer> parts(topology_.hosts(), chunk.held);
      std::vector<const std::byte*> sources;
      for (int host = 0; host < topology_.hosts(); ++host) {
        if (host != group_.host())
          co_await self_.receive_chunk(delegate(chunk, host), key, parts[host]);
        for (std::size_t at = 0; at < parts[host].bytes(); at += bytes)
          sources.push_back(parts[host].data() + at);
      }
      chunk.held = holds_in_output(chunk) ? NetBuffer::borrowing(output(chunk).data(), bytes)
                                          : self_.allocate(bytes);
      reduction_.combine(chunk.held.data(), sources, chunk.count, true);
    } else {
      co_await receive_result(index);
    }
    const MatchKey onward = self_.key(Phase::kFromOwner, index);
    if (chunk.receiver == kEveryRank) {
      for (int step = 1; step < topology_.hosts(); ++step) {
        const int rank = delegate(chunk, (group_.host() + step) % topology_.hosts());
        if (rank != chunk.sender) co_await self_.send_chunk(rank, onward, chunk.held);
      }
    } else if (chunk.receiver != group_.rank()) {
      co_await self_.send_chunk(chunk.receiver, onward, chunk.held);
    }
  }

  Coroutine broadcast_on_host(std::size_t index) {
    co_await self_.finish_handshake();  // This stage writes the output.
    Chunk& chunk = chunks_[index];
    if (chunk.owner != group_.rank()) co_await receive_result(index);
    NetBuffer held = std::exchange(chunk.held, {});
    const bool holds = holder(chunk) == group_.rank();
    if (!holds && chunk.receiver != kEveryRank) co_return;
    const std::span<std::byte> out = output(chunk);
    const bool adds = call_.residual != nullptr;
    if (!holds && adds) held = self_.allocate(out.size());
    const std::byte* result = holds || adds ? held.data() : out.data();
    if (chunk.sender == group_.rank()) result = input(chunk);
    if (chunk.receiver == kEveryRank && group_.local_ranks().size() > 1) {
      const BufferList list = BufferList::single(result, out.size());
      const Call local({.op = Op::kBroadcast, .root = topology_.local_rank_of(holder(chunk))}, list,
                       list);
      co_await self_.on_host(local);
    }
    if (adds) {
      reduction_.deliver(result, chunk.first, chunk.count);
    } else if (result != out.data()) {
      std::memcpy(out.data(), result, out.size());
    }
  }

  HierarchicalCollective& self_;
  const GroupState& group_;
  const Topology& topology_;
  const Call& call_;
  StagedReduction reduction_;
  std::size_t lag_;  // How many chunks each stage is behind the one before.
  std::vector<Chunk> chunks_;
  std::size_t iteration_ = 0;  // The chunk that is in the first stage.
  std::size_t posted_ = 0;     // The chunks that post_outputs has dealt with.
};

}  // namespace

Coroutine chunked_pipeline(HierarchicalCollective& collective) {
  ChunkedPipeline algorithm(collective);
  co_await algorithm.run();
}

}  // namespace stretto::detail
