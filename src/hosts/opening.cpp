// Every collective across hosts opens with a merge of all ranks' digests: at each host's first
// rank, then among those by recursive doubling, and back out. So all ranks reach one verdict before
// any writes its output, and a small call needs nothing else.

#include <bit>

#include "base/numbers.h"
#include "collectives/announcement.h"
#include "collectives/route.h"
#include "hosts/digest.h"
#include "hosts/spread_collective.h"

namespace stretto::detail {
namespace {

using Phase = SpreadCollective::Phase;

// Up to here, one step with all other hosts beats several with one each.
constexpr int kMostHostsAtOnce = 4;

// Gives `digest` to the first ranks of these hosts, and merges theirs with it.
Routine trade(SpreadCollective& self, const Digester& digester, std::span<const int> hosts,
              int step, Parcel& digest) {
  const Topic topic = self.topic(Phase::kOpening, step);
  for (const int host : hosts) {
    if (host != self.group.host) self.send(self.group.layout.delegate(host, 0), topic, digest);
  }
  std::vector<Parcel> parcels(hosts.size(), digest);
  std::vector<const std::byte*> digests;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    if (hosts[i] != self.group.host)
      co_await self.receive(self.group.layout.delegate(hosts[i], 0), topic, parcels[i]);
    digests.push_back(parcels[i].data());
  }
  digest = digester.merge(digests);
}

// Hosts beyond the largest power of two hand their digests in first, and are told the result last.
Routine merge_over_hosts(SpreadCollective& self, const Digester& digester, Parcel& digest) {
  const Layout& layout = self.group.layout;
  const int own = self.group.host;
  std::vector<int> hosts = numbers_below(layout.hosts() <= kMostHostsAtOnce ? layout.hosts() : 2);
  if (layout.hosts() <= kMostHostsAtOnce) {
    co_await trade(self, digester, hosts, 0, digest);
    co_return;
  }
  const int power = static_cast<int>(std::bit_floor(static_cast<unsigned>(layout.hosts())));
  const Topic aside = self.topic(Phase::kOpening, 0);
  const int twin = (own ^ power) < layout.hosts() ? layout.delegate(own ^ power, 0) : -1;
  if (own >= power) {
    self.send(twin, aside, digest);
    co_await self.receive(twin, aside, digest);
    co_return;
  }
  if (twin >= 0) {
    Parcel theirs;
    co_await self.receive(twin, aside, theirs);
    digest = digester.merge({{digest.data(), theirs.data()}});
  }
  for (int bit = 1; bit < power; bit *= 2) {
    hosts[0] = own & ~bit;
    hosts[1] = own | bit;
    co_await trade(self, digester, hosts, bit, digest);
  }
  if (twin >= 0) self.send(twin, aside, digest);
}

struct Testimony {
  Claim claim;
  StreamName device_stream;
};

// The group's first rank hears every rank's call, and fails the group with the story.
Routine explain(SpreadCollective& self) {
  const Spread& group = self.group;
  const Topic topic = self.topic(Phase::kExplaining, 0);
  const std::vector<Counts> own = counts_of(self.call(), group.rank, group.size);
  const Claim claim = {self.call().signature, longest_piece(self.call())};
  self.send(0, topic,
            Parcel::of(Testimony{claim, {device_stream_of(self.call())}}, own.data(),
                       own.size() * sizeof(Counts)));
  std::vector<Parcel> parcels(group.size);
  std::vector<Claim> claims;
  for (int rank = 0; rank < group.size; ++rank) {
    co_await self.receive(rank, topic, parcels[rank]);  // Other ranks wait here for the failure.
    claims.push_back(parcels[rank].head<Claim>());
  }
  std::string text = describe_claims(claims, group.setup.global_ranks, group.loose_dtypes);
  const auto stream = [&](int rank) {
    return reinterpret_cast<const Testimony*>(parcels[rank].data())->device_stream.view();
  };
  if (text.empty())
    text = describe_streams(describe(group.global(claim.signature), longest_piece(self.call())),
                            group.setup.global_ranks, stream);
  const auto counts = [&](int rank) {
    return reinterpret_cast<const Counts*>(parcels[rank].data() + sizeof(Testimony));
  };
  self.fail_with_mismatch(
      text.empty() ? describe_counts(claim.signature.op, group.setup.global_ranks, counts) : text);
}

}  // namespace

Routine open_call(SpreadCollective& self, bool& finished) {
  const Spread& group = self.group;
  const Digester digester = self.digester();
  const std::size_t neighbours = group.members.size();
  const bool leads = group.members.rank() == 0;
  // The ranks of a host may disagree, so their slots have one size.
  const std::size_t slot = digester.most_bytes();
  const Parcel slots(neighbours > 1 ? slot * (leads ? 1 + neighbours : 1) : 0);
  const Side own_slot = Side::single(slots.data(), slot);
  Parcel digest = digester.own();
  if (neighbours > 1) {
    slots.put(0, digest.data(), digest.bytes());
    const Call gather({Op::kGather}, own_slot,
                      leads ? Side::even(slots.data() + slot, slot, slot) : Side());
    co_await self.locally(gather);
    std::vector<const std::byte*> digests;
    for (std::size_t i = 1; i <= neighbours && leads; ++i)
      digests.push_back(slots.data() + i * slot);
    if (leads) digest = digester.merge(digests);
  }
  if (leads) co_await merge_over_hosts(self, digester, digest);
  if (neighbours > 1) {
    if (leads) slots.put(0, digest.data(), digest.bytes());
    const Call broadcast({Op::kBroadcast}, own_slot, own_slot);
    co_await self.locally(broadcast);
    digest = slots;
  }
  const Digester::Outcome outcome = digester.conclude(digest.data());
  if (outcome == Digester::Outcome::kDisagreed) co_await explain(self);
  finished = outcome == Digester::Outcome::kFinished;
}

}  // namespace stretto::detail
