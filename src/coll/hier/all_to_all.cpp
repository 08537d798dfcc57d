// All-to-all, scatter and gather, where each segment has one sender and one receiver. Segments
// within a host are a local all-to-all. Large segments between hosts go straight from sender to
// receiver. Small ones are bundled: one message for each pair of hosts, between a proxy rank on
// each host.

#include <numeric>

#include "call/check.h"
#include "call/route.h"
#include "coll/hier/hierarchical_collective.h"

namespace stretto::detail {
namespace {

// Consecutive segments of one buffer.
struct PackBuffer {
  explicit PackBuffer(const std::vector<std::size_t>& sizes)
      : buffer(std::reduce(sizes.begin(), sizes.end())) {
    std::byte* next = buffer.data();
    for (const std::size_t size : sizes) {
      segments.push_back({next, size});
      cursors.push_back(std::exchange(next, next + size));
    }
  }

  std::byte* take(std::size_t segment, std::size_t bytes) {
    return std::exchange(cursors[segment], cursors[segment] + bytes);
  }

  NetBuffer buffer;
  std::vector<Segment> segments;
  std::vector<std::byte*> cursors;
};

class AllToAll {
 public:
  explicit AllToAll(HierarchicalCollective& self)
      : self_(self),
        group_(self.group()),
        topology_(group_.topology()),
        route_(self.call(), group_.rank()),
        local_ranks_(topology_.members(group_.host())),
        local_rank_(group_.topology().local_rank_of(group_.rank())) {}

  Coroutine run() {
    const std::size_t remote_ranks = group_.size() - local_ranks_.size();
    const Tuning& tuning = self_.tuning();
    // `lag` is how many rounds the sends run ahead of the receives. It is shorter on a named
    // stream, so that calls on other streams do not queue behind much of this one's data. The
    // credits need the same lag on all hosts, so it follows from the mean number of remote ranks.
    const std::size_t lag = divide_up(self_.is_on_named_stream() ? 1 : 8,
                                      group_.size() - group_.size() / topology_.hosts());
    std::size_t longest = 0;
    for (int rank = 0; rank < group_.size(); ++rank)
      longest = std::max({longest, outgoing(rank).count, incoming(rank).count});
    chunk_ = std::clamp(tuning.in_flight / (2 * group_.size()), tuning.bundled, tuning.max_chunk);
    self_.set_credit_window(lag + 1);

    for (std::size_t round = 0; round < lag && round * chunk_ < longest; ++round) {
      co_await send_round(round);
    }
    co_await self_.finish_handshake();
    // As far ahead as the credits let a sender get.
    const std::size_t rounds_posted = 2 * (lag + 1);
    for (std::size_t round = 0; round < rounds_posted; ++round) post_round(round);
    co_await exchange_on_host();
    co_await send_bundles();
    for (std::size_t round = 0; round * chunk_ < longest; ++round) {
      co_await self_.until_unsent(lag * remote_ranks);
      post_round(round + rounds_posted);
      co_await send_round(round + lag);
      co_await receive_round(round);
    }
    co_await receive_bundles();
  }

 private:
  using Phase = HierarchicalCollective::Phase;

  // The segments for and from a rank, with their counts in bytes.
  Segment outgoing(int rank) const {
    return {route_.sent_to(rank).data, self_.bytes(route_.sent_to(rank).count)};
  }
  Segment incoming(int rank) const {
    return {route_.received_from(rank).data, self_.bytes(route_.received_from(rank).count)};
  }

  bool is_bundled(int rank, std::size_t bytes) const {
    return !group_.is_local(rank) && bytes <= self_.tuning().bundled;
  }

  // Empty if the segment does not go directly, or has ended.
  Segment chunk_of(int rank, Segment segment, std::size_t round) const {
    if (group_.is_local(rank) || is_bundled(rank, segment.count) || round * chunk_ >= segment.count)
      return {};
    return {segment.data + round * chunk_, std::min(chunk_, segment.count - round * chunk_)};
  }

  Coroutine send_round(std::size_t round) {
    for (int step = 1; step < group_.size(); ++step) {
      const int rank = (group_.rank() + step) % group_.size();
      const Segment chunk = chunk_of(rank, outgoing(rank), round);
      if (chunk.count == 0) continue;
      co_await self_.send_chunk(rank, self_.key(Phase::kDirect, round),
                                NetBuffer::borrowing(chunk.data, chunk.count));
    }
  }

  void post_round(std::size_t round) {
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Segment chunk = chunk_of(rank, incoming(rank), round);
      self_.post(rank, self_.key(Phase::kDirect, round), {chunk.data, chunk.count});
    }
  }

  Coroutine receive_round(std::size_t round) {
    const MatchKey key = self_.key(Phase::kDirect, round);
    for (int step = group_.size() - 1; step > 0; --step) {
      const int rank = (group_.rank() + step) % group_.size();
      const Segment chunk = chunk_of(rank, incoming(rank), round);
      if (chunk.count == 0) continue;
      co_await self_.receive_chunk_into(rank, key, std::span(chunk.data, chunk.count));
    }
  }

  Coroutine exchange(const std::vector<Segment>& out, const std::vector<Segment>& in) {
    if (local_ranks_.size() == 1) {
      if (out[0].data != in[0].data) std::copy_n(out[0].data, out[0].count, in[0].data);
      co_return;
    }
    const Call call({Op::kAllToAll}, BufferList::listed(out), BufferList::listed(in));
    co_await self_.on_host(call);
  }

  // Exchanges the segments within this host, and tells each proxy the sizes of the small segments
  // that it is to forward.
  Coroutine exchange_on_host() {
    std::vector<Segment> out;
    std::vector<Segment> in;
    for (const int rank : local_ranks_) {
      out.push_back(outgoing(rank));
      in.push_back(incoming(rank));
    }
    // An own segment that stays where it is would look like an overlap.
    if (out[local_rank_].data == in[local_rank_].data) out[local_rank_] = in[local_rank_] = {};
    co_await exchange(out, in);
    small_.resize(local_ranks_.size() * group_.size());
    for (int rank = 0; rank < group_.size(); ++rank) {
      const auto bundled = [&](Segment segment) {
        return is_bundled(rank, segment.count) ? segment.count : 0;
      };
      small_[local_rank_ * group_.size() + rank] = {bundled(outgoing(rank)),
                                                    bundled(incoming(rank))};
    }
    const std::size_t row = group_.size() * sizeof(Counts);
    const Call share({Op::kAllGather}, BufferList::single(&small(local_rank_, 0), row),
                     BufferList::strided(small_.data(), row, row));
    if (local_ranks_.size() > 1) co_await self_.on_host(share);
  }

  const Counts& small(std::size_t local_rank, int rank) const {
    return small_[local_rank * group_.size() + rank];
  }
  std::size_t proxy(int host) const { return host % local_ranks_.size(); }
  bool is_proxy_for(int host) const { return host != group_.host() && proxy(host) == local_rank_; }

  // Two buffers: one with a segment for each proxy, and one, for this rank as a proxy, with a
  // segment for each local rank.
  std::pair<PackBuffer, PackBuffer> pack_buffers(std::uint64_t Counts::* direction) const {
    std::vector<std::size_t> own(local_ranks_.size());
    std::vector<std::size_t> forwarded(local_ranks_.size());
    for (int rank = 0; rank < group_.size(); ++rank) {
      own[proxy(topology_.host_of(rank))] += small(local_rank_, rank).*direction;
      if (!is_proxy_for(topology_.host_of(rank))) continue;
      for (std::size_t local_rank = 0; local_rank < forwarded.size(); ++local_rank)
        forwarded[local_rank] += small(local_rank, rank).*direction;
    }
    return {PackBuffer(own), PackBuffer(forwarded)};
  }

  std::size_t bundle_bytes(int host, std::uint64_t Counts::* direction) const {
    if (!is_proxy_for(host)) return 0;
    std::size_t bytes = 0;
    for (std::size_t local_rank = 0; local_rank < local_ranks_.size(); ++local_rank) {
      for (const int rank : topology_.members(host)) bytes += small(local_rank, rank).*direction;
    }
    return bytes;
  }

  // A bundle has its segments by sender, and then by receiver.
  Coroutine send_bundles() {
    auto both = pack_buffers(&Counts::sent);
    PackBuffer& own = both.first;
    PackBuffer& forwarded = both.second;
    for (int host = 0; host < topology_.hosts(); ++host) {
      for (const int rank : topology_.members(host)) {
        const std::size_t bytes = small(local_rank_, rank).sent;
        std::copy_n(outgoing(rank).data, bytes, own.take(proxy(host), bytes));
      }
    }
    co_await exchange(own.segments, forwarded.segments);
    for (int host = 0; host < topology_.hosts(); ++host) {
      const NetBuffer bundle(bundle_bytes(host, &Counts::sent));
      if (bundle.bytes() == 0) continue;
      std::byte* next = bundle.data();
      for (std::size_t local_rank = 0; local_rank < local_ranks_.size(); ++local_rank) {
        for (const int rank : topology_.members(host)) {
          next = std::copy_n(forwarded.take(local_rank, small(local_rank, rank).sent),
                             small(local_rank, rank).sent, next);
        }
      }
      self_.send(topology_.delegate(host, group_.host()), self_.key(Phase::kBundle, 0), bundle);
    }
  }

  Coroutine receive_bundles() {
    auto both = pack_buffers(&Counts::expected);
    PackBuffer& own = both.first;
    PackBuffer& forwarded = both.second;
    const MatchKey key = self_.key(Phase::kBundle, 0);
    for (int host = 0; host < topology_.hosts(); ++host) {
      if (bundle_bytes(host, &Counts::expected) == 0) continue;
      NetBuffer bundle;
      co_await self_.receive(topology_.delegate(host, group_.host()), key, bundle);
      const std::byte* next = bundle.data();
      for (const int rank : topology_.members(host)) {
        for (std::size_t local_rank = 0; local_rank < local_ranks_.size(); ++local_rank) {
          const std::size_t bytes = small(local_rank, rank).expected;
          std::copy_n(std::exchange(next, next + bytes), bytes, forwarded.take(local_rank, bytes));
        }
      }
    }
    co_await exchange(forwarded.segments, own.segments);
    for (int host = 0; host < topology_.hosts(); ++host) {
      for (const int rank : topology_.members(host)) {
        const std::size_t bytes = small(local_rank_, rank).expected;
        std::copy_n(own.take(proxy(host), bytes), bytes, incoming(rank).data);
      }
    }
  }

  HierarchicalCollective& self_;
  const GroupState& group_;
  const Topology& topology_;
  Route route_;
  const std::vector<int>& local_ranks_;
  std::size_t local_rank_;
  std::size_t chunk_ = 0;
  std::vector<Counts> small_;  // The bytes of bundled segments, by local rank and then by rank.
};

}  // namespace

Coroutine all_to_all(HierarchicalCollective& collective) {
  AllToAll algorithm(collective);
  co_await algorithm.run();
}

}  // namespace stretto::detail
