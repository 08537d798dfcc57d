// Large reductions, broadcasts and all-gathers. The message is cut into chunks, and each chunk has
// an owner, to which it is brought and from which it is spread. Within a host that is a local
// reduce or broadcast, so a chunk enters and leaves each host at most once in each direction.
// Owners and delegates rotate, which shares out the links and the work. The three stages of
// successive chunks run a fixed distance apart, so that copying here overlaps sending there, and so
// that a host's ranks make their local calls in one order.

#include "hosts/spread_collective.h"
#include "hosts/stages.h"

namespace stretto::detail {
namespace {

constexpr int kEveryRank = -1;
constexpr std::size_t kMostSplits =
    16;  // Of the least chunk. Smaller messages are mostly overhead.

struct Chunk {
  int giver;  // kEveryRank: their inputs are reduced.
  int owner;
  int taker;
  std::size_t turn;
  int piece;
  std::size_t first;  // Elements, within the piece.
  std::size_t count;
  Parcel held = {};
};

class Relay {
 public:
  explicit Relay(SpreadCollective& self)
      : self_(self),
        group_(self.group),
        layout_(group_.layout),
        call_(self.call()),
        stages_(call_, group_.size),
        lag_(std::max(8, 2 * layout_.hosts())) {
    const Op op = call_.signature.op;
    const std::size_t hosts = layout_.hosts();
    const Side& whole = reduces(op) ? call_.in : call_.out;
    const Tuning& tuning = self.tuning();
    const std::size_t longest =
        std::clamp(tuning.in_flight / (2 * lag_), tuning.least_chunk, tuning.link_chunk);
    // Every owner gets as many chunks as any other.
    const std::size_t share =
        divide_up(self.bytes(whole.count), deals(op) || collects(op) ? 1 : hosts);
    const std::size_t even = divide_up(share, std::max<std::size_t>(divide_up(share, longest), 1));
    // An owner's link carries its chunk once for each other host, so more hosts want more owners.
    const std::size_t least = divide_up(tuning.least_chunk, std::min(hosts - 1, kMostSplits));
    const std::size_t step = divide_up(std::max(even, least), self.bytes(1));
    for (std::size_t first = 0; first < whole.count; first += step) {
      if (deals(op) || collects(op)) {
        add_pieces(whole, first, step);
      } else {
        add_part(first, std::min(step, whole.count - first));
      }
    }
  }

  Routine run() {
    for (std::size_t i = 0; i < chunks_.size() + 2 * lag_; ++i) {
      if (i < chunks_.size()) co_await bring(i);
      if (i - lag_ < chunks_.size()) co_await settle(i - lag_);
      if (i - 2 * lag_ < chunks_.size()) co_await spread(i - 2 * lag_);
      if (i < chunks_.size() + lag_) co_await self_.until_unsent(2 * lag_);
    }
  }

 private:
  using Phase = SpreadCollective::Phase;

  // A chunk of each rank's piece, with the hosts taking turns.
  void add_pieces(const Side& side, std::size_t first, std::size_t step) {
    const bool gathers = collects(call_.signature.op);
    for (std::size_t place = 0, seen = 0; std::cmp_less(seen, group_.size); ++place) {
      for (int host = 0; host < layout_.hosts(); ++host) {
        if (place >= layout_.members(host).size()) continue;
        ++seen;
        const int rank = layout_.members(host)[place];
        if (first >= side.at(rank).count) continue;
        chunks_.push_back({gathers ? rank : kEveryRank, rank, gathers ? kEveryRank : rank, place,
                           rank, first, std::min(step, side.at(rank).count - first)});
      }
    }
  }

  // A root's host owns nothing: its link is busy enough. With two hosts the other owns it all.
  void add_part(std::size_t first, std::size_t count) {
    const auto [op, dtype, reduction, flags, root] = call_.signature;
    const std::size_t owners = layout_.hosts() - (op == Op::kAllReduce ? 0 : 1);
    const std::size_t turn = chunks_.size() / owners;
    const int host =
        static_cast<int>((layout_.host_of(root) + 1 + chunks_.size() % owners) % layout_.hosts());
    const int owner = op == Op::kReduce && owners == 1 ? root : layout_.delegate(host, turn);
    chunks_.push_back({op == Op::kBroadcast ? root : kEveryRank, owner,
                       op == Op::kReduce ? root : kEveryRank, turn, 0, first, count});
  }

  int delegate(const Chunk& chunk, int host) const {
    for (const int rank : {chunk.owner, chunk.giver}) {
      if (rank != kEveryRank && layout_.host_of(rank) == host) return rank;
    }
    return layout_.delegate(host, chunk.turn);
  }

  const std::byte* input(const Chunk& chunk) const {
    return call_.in.at(chunk.piece).data + self_.bytes(chunk.first);
  }
  std::byte* output(const Chunk& chunk) const {
    return call_.out.at(chunk.piece).data + self_.bytes(chunk.first);
  }

  Routine bring(std::size_t index) {
    Chunk& chunk = chunks_[index];
    const std::size_t bytes = self_.bytes(chunk.count);
    const int collector = chunk.giver == kEveryRank ? delegate(chunk, group_.host) : chunk.giver;
    const bool collects_here = collector == group_.rank;
    const bool raw = stages_.needs_all_inputs();
    if (collects_here) chunk.held = Parcel(bytes * (raw ? group_.members.size() : 1));
    if (chunk.giver != kEveryRank || (raw && group_.members.size() == 1)) {
      if (collects_here) chunk.held.put(0, input(chunk), bytes);
    } else if (group_.members.size() == 1) {
      stages_.begin(chunk.held.data(), input(chunk), chunk.count);
    } else {
      const Reduction first = raw ? Reduction() : stages_.first();
      Call local({raw ? Op::kGather : Op::kReduce, call_.signature.dtype, first.op, 0,
                  layout_.place_of(collector)},
                 Side::single(input(chunk), chunk.count));
      if (collects_here) local.out = Side::even(chunk.held.data(), chunk.count, raw ? bytes : 0);
      local.factor = first.factor;
      co_await self_.open();
      co_await self_.locally(local);
    }
    if (collects_here && chunk.owner != group_.rank) {
      self_.send(chunk.owner, self_.topic(Phase::kToOwner, index), std::exchange(chunk.held, {}));
    }
  }

  Routine settle(std::size_t index) {
    Chunk& chunk = chunks_[index];
    if (chunk.owner != group_.rank) co_return;
    if (chunk.giver != group_.rank) co_await self_.open();
    const Topic topic = self_.topic(Phase::kToOwner, index);
    if (chunk.giver == kEveryRank) {
      std::vector<Parcel> parts(layout_.hosts(), chunk.held);
      std::vector<const std::byte*> sources;
      for (int host = 0; host < layout_.hosts(); ++host) {
        if (host != group_.host) co_await self_.receive(delegate(chunk, host), topic, parts[host]);
        for (std::size_t at = 0; at < parts[host].bytes(); at += self_.bytes(chunk.count))
          sources.push_back(parts[host].data() + at);
      }
      if (stages_.needs_all_inputs()) chunk.held = Parcel(self_.bytes(chunk.count));
      stages_.combine(chunk.held.data(), sources, chunk.count, true);
    } else if (chunk.giver != group_.rank) {
      co_await self_.receive(chunk.giver, topic, chunk.held);
    }
    const Topic onward = self_.topic(Phase::kFromOwner, index);
    if (chunk.taker != kEveryRank && chunk.taker != group_.rank)
      self_.send(chunk.taker, onward, chunk.held);
    for (int step = 1; step < layout_.hosts() && chunk.taker == kEveryRank; ++step) {
      const int rank = delegate(chunk, (group_.host + step) % layout_.hosts());
      if (rank != chunk.giver) self_.send(rank, onward, chunk.held);
    }
  }

  Routine spread(std::size_t index) {
    co_await self_.open();
    Chunk& chunk = chunks_[index];
    Parcel held = std::exchange(chunk.held, {});
    const std::size_t bytes = self_.bytes(chunk.count);
    const int holder = chunk.taker == kEveryRank ? delegate(chunk, group_.host) : chunk.taker;
    const bool holds = holder == group_.rank;
    if (holds && holder != chunk.owner && holder != chunk.giver) {
      const Topic topic = self_.topic(Phase::kFromOwner, index);
      co_await self_.receive(chunk.owner, topic, held);
    }
    if (!holds && chunk.taker != kEveryRank) co_return;
    const bool adds = call_.residual != nullptr;
    if (!holds && adds) held = Parcel(bytes);
    const std::byte* result = holds && holder == chunk.giver ? input(chunk) : held.data();
    if (chunk.taker == kEveryRank && group_.members.size() > 1) {
      const Side side = Side::single(holds || adds ? result : output(chunk), bytes);
      const Call local({.op = Op::kBroadcast, .root = layout_.place_of(holder)}, side, side);
      co_await self_.locally(local);
    }
    if (adds) {
      stages_.deliver(result, chunk.first, chunk.count);
    } else if (holds && result != output(chunk)) {
      std::memcpy(output(chunk), result, bytes);
    }
  }

  SpreadCollective& self_;
  Spread& group_;
  const Layout& layout_;
  const Call& call_;
  Stages stages_;
  std::size_t lag_;
  std::vector<Chunk> chunks_;
};

}  // namespace

Routine relay(SpreadCollective& collective) {
  Relay relay(collective);
  co_await relay.run();
}

}  // namespace stretto::detail
