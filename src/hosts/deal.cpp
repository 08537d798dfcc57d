// All-to-all, scatter and gather, where each piece has one giver and one taker. Pieces within a
// host are a local all-to-all. Large pieces between hosts go straight from giver to taker. Small
// ones are bundled: one message for each pair of hosts, between a delegate on each side.

#include "collectives/agreement.h"
#include "collectives/route.h"
#include "hosts/spread_collective.h"

namespace stretto::detail {
namespace {

// Consecutive pieces of one parcel.
struct Tray {
  explicit Tray(const std::vector<std::size_t>& sizes)
      : parcel(std::reduce(sizes.begin(), sizes.end())) {
    std::byte* next = parcel.data();
    for (const std::size_t size : sizes) {
      pieces.push_back({next, size});
      cursors.push_back(std::exchange(next, next + size));
    }
  }

  std::byte* take(std::size_t piece, std::size_t bytes) {
    return std::exchange(cursors[piece], cursors[piece] + bytes);
  }

  Parcel parcel;
  std::vector<Piece> pieces;
  std::vector<std::byte*> cursors;
};

class Deal {
 public:
  explicit Deal(SpreadCollective& self)
      : self_(self),
        group_(self.group),
        layout_(group_.layout),
        route_(self.call(), group_.rank),
        neighbours_(layout_.members(group_.host)),
        own_place_(group_.members.rank()) {}

  Routine run() {
    const std::size_t strangers = group_.size - neighbours_.size();
    const Tuning& tuning = self_.tuning();
    // A named stream's call runs beside others, which must not queue behind much of it.
    const std::size_t lag = divide_up(self_.is_on_named_stream() ? 1 : 8, strangers);
    std::size_t longest = 0;
    for (int rank = 0; rank < group_.size; ++rank)
      longest = std::max({longest, given(rank).count, taken(rank).count});
    chunk_ =
        std::clamp(tuning.in_flight / (2 * group_.size), tuning.least_chunk, tuning.link_chunk);

    for (std::size_t round = 0; round < lag; ++round) send_round(round);
    co_await self_.open();
    co_await deal_locally();
    co_await send_bundles();
    for (std::size_t round = 0; round * chunk_ < longest; ++round) {
      co_await self_.until_unsent(lag * strangers);
      send_round(round + lag);
      co_await receive_round(round);
    }
    co_await receive_bundles();
  }

 private:
  using Phase = SpreadCollective::Phase;

  // In bytes.
  Piece given(int rank) const {
    return {route_.given_to(rank).data, self_.bytes(route_.given_to(rank).count)};
  }
  Piece taken(int rank) const {
    return {route_.taken_from(rank).data, self_.bytes(route_.taken_from(rank).count)};
  }

  bool is_bundled(int rank, std::size_t bytes) const {
    return !group_.is_local(rank) && bytes <= self_.tuning().bundled;
  }

  // Empty if the piece does not go directly, or has ended.
  Piece chunk_of(int rank, Piece piece, std::size_t round) const {
    if (group_.is_local(rank) || is_bundled(rank, piece.count) || round * chunk_ >= piece.count)
      return {};
    return {piece.data + round * chunk_, std::min(chunk_, piece.count - round * chunk_)};
  }

  void send_round(std::size_t round) {
    for (int step = 1; step < group_.size; ++step) {
      const int rank = (group_.rank + step) % group_.size;
      const auto [data, bytes] = chunk_of(rank, given(rank), round);
      if (bytes > 0) self_.send(rank, self_.topic(Phase::kDirect, round), {data, bytes});
    }
  }

  Routine receive_round(std::size_t round) {
    const Topic topic = self_.topic(Phase::kDirect, round);
    for (int step = group_.size - 1; step > 0; --step) {
      const int rank = (group_.rank + step) % group_.size;
      const Piece chunk = chunk_of(rank, taken(rank), round);
      if (chunk.count == 0) continue;
      Parcel parcel;
      co_await self_.receive(rank, topic, parcel);
      std::memcpy(chunk.data, parcel.data(), chunk.count);
    }
  }

  Routine exchange(const std::vector<Piece>& out, const std::vector<Piece>& in) {
    if (neighbours_.size() == 1) {
      if (out[0].data != in[0].data) std::copy_n(out[0].data, out[0].count, in[0].data);
      co_return;
    }
    const Call call({Op::kAllToAll}, Side::listed(out), Side::listed(in));
    co_await self_.locally(call);
  }

  // Also tells each delegate the sizes of the small pieces that it is to carry.
  Routine deal_locally() {
    std::vector<Piece> out;
    std::vector<Piece> in;
    for (const int rank : neighbours_) {
      out.push_back(given(rank));
      in.push_back(taken(rank));
    }
    // An own piece that stays where it is would look like an overlap.
    if (out[own_place_].data == in[own_place_].data) out[own_place_] = in[own_place_] = {};
    co_await exchange(out, in);
    small_.resize(neighbours_.size() * group_.size);
    for (int rank = 0; rank < group_.size; ++rank) {
      const auto bundled = [&](Piece piece) {
        return is_bundled(rank, piece.count) ? piece.count : 0;
      };
      small_[own_place_ * group_.size + rank] = {bundled(given(rank)), bundled(taken(rank))};
    }
    const std::size_t row = group_.size * sizeof(Counts);
    const Call share({Op::kAllGather}, Side::single(&small(own_place_, 0), row),
                     Side::even(small_.data(), row, row));
    if (neighbours_.size() > 1) co_await self_.locally(share);
  }

  const Counts& small(std::size_t place, int rank) const {
    return small_[place * group_.size + rank];
  }
  std::size_t carrier(int host) const { return host % neighbours_.size(); }
  bool carries(int host) const { return host != group_.host && carrier(host) == own_place_; }

  // The bytes that this rank has with each carrier, and as a carrier with each of its neighbours.
  std::pair<Tray, Tray> trays(std::uint64_t Counts::* side) const {
    std::vector<std::size_t> own(neighbours_.size());
    std::vector<std::size_t> carried(neighbours_.size());
    for (int rank = 0; rank < group_.size; ++rank) {
      own[carrier(layout_.host_of(rank))] += small(own_place_, rank).*side;
      for (std::size_t place = 0; place < carried.size() && carries(layout_.host_of(rank)); ++place)
        carried[place] += small(place, rank).*side;
    }
    return {Tray(own), Tray(carried)};
  }

  std::size_t bundle_bytes(int host, std::uint64_t Counts::* side) const {
    std::size_t bytes = 0;
    for (std::size_t place = 0; place < neighbours_.size() && carries(host); ++place) {
      for (const int rank : layout_.members(host)) bytes += small(place, rank).*side;
    }
    return bytes;
  }

  // A bundle has its pieces by giver, and then by taker.
  Routine send_bundles() {
    auto both = trays(&Counts::given);
    Tray& own = both.first;
    Tray& carried = both.second;
    for (int host = 0; host < layout_.hosts(); ++host) {
      for (const int rank : layout_.members(host)) {
        const std::size_t bytes = small(own_place_, rank).given;
        std::copy_n(given(rank).data, bytes, own.take(carrier(host), bytes));
      }
    }
    co_await exchange(own.pieces, carried.pieces);
    for (int host = 0; host < layout_.hosts(); ++host) {
      const Parcel bundle(bundle_bytes(host, &Counts::given));
      if (bundle.bytes() == 0) continue;
      std::byte* next = bundle.data();
      for (std::size_t place = 0; place < neighbours_.size(); ++place) {
        for (const int rank : layout_.members(host)) {
          next = std::copy_n(carried.take(place, small(place, rank).given),
                             small(place, rank).given, next);
        }
      }
      self_.send(layout_.delegate(host, group_.host), self_.topic(Phase::kBundle, 0), bundle);
    }
  }

  Routine receive_bundles() {
    auto both = trays(&Counts::expected);
    Tray& own = both.first;
    Tray& carried = both.second;
    const Topic topic = self_.topic(Phase::kBundle, 0);
    for (int host = 0; host < layout_.hosts(); ++host) {
      if (bundle_bytes(host, &Counts::expected) == 0) continue;
      Parcel bundle;
      co_await self_.receive(layout_.delegate(host, group_.host), topic, bundle);
      const std::byte* next = bundle.data();
      for (const int rank : layout_.members(host)) {
        for (std::size_t place = 0; place < neighbours_.size(); ++place) {
          const std::size_t bytes = small(place, rank).expected;
          std::copy_n(std::exchange(next, next + bytes), bytes, carried.take(place, bytes));
        }
      }
    }
    co_await exchange(carried.pieces, own.pieces);
    for (int host = 0; host < layout_.hosts(); ++host) {
      for (const int rank : layout_.members(host)) {
        const std::size_t bytes = small(own_place_, rank).expected;
        std::copy_n(own.take(carrier(host), bytes), bytes, taken(rank).data);
      }
    }
  }

  SpreadCollective& self_;
  Spread& group_;
  const Layout& layout_;
  Route route_;
  const std::vector<int>& neighbours_;
  std::size_t own_place_;
  std::size_t chunk_ = 0;
  std::vector<Counts> small_;  // The bytes of bundled pieces, by neighbour and then by rank.
};

}  // namespace

Routine deal(SpreadCollective& collective) {
  Deal deal(collective);
  co_await deal.run();
}

}  // namespace stretto::detail
