// Every collective across hosts opens with a merge of all ranks' summaries: at each host's first
// rank, then among those by recursive doubling, and back out. So all ranks reach one result before
// any writes its output, and a small call needs nothing else.

#include <bit>

#include "base/numbers.h"
#include "call/route.h"
#include "collectives/header_only.h"
#include "hosts/call_summary.h"
#include "hosts/hierarchical_collective.h"

namespace stretto::detail {
namespace {

using Phase = HierarchicalCollective::Phase;

// Up to here, one step with all other hosts beats several with one each.
constexpr int kMaxHostsAtOnce = 4;

// Gives `summary` to the first ranks of these hosts, and merges theirs with it.
Coroutine trade(HierarchicalCollective& self, const CallSummarizer& summarizer,
                std::span<const int> hosts, int step, NetBuffer& summary) {
  const MatchKey key = self.key(Phase::kHandshake, step);
  for (const int host : hosts) {
    if (host != self.group.host) self.send(self.group.topology.delegate(host, 0), key, summary);
  }
  std::vector<NetBuffer> buffers(hosts.size(), summary);
  std::vector<const std::byte*> summaries;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    if (hosts[i] != self.group.host)
      co_await self.receive(self.group.topology.delegate(hosts[i], 0), key, buffers[i]);
    summaries.push_back(buffers[i].data());
  }
  summary = summarizer.merge(summaries);
}

// Hosts beyond the largest power of two hand their summaries in first, and are told the result
// last.
Coroutine merge_over_hosts(HierarchicalCollective& self, const CallSummarizer& summarizer,
                           NetBuffer& summary) {
  const Topology& topology = self.group.topology;
  const int own = self.group.host;
  std::vector<int> hosts = iota(topology.hosts() <= kMaxHostsAtOnce ? topology.hosts() : 2);
  if (topology.hosts() <= kMaxHostsAtOnce) {
    co_await trade(self, summarizer, hosts, 0, summary);
    co_return;
  }
  const int power = static_cast<int>(std::bit_floor(static_cast<unsigned>(topology.hosts())));
  const MatchKey aside = self.key(Phase::kHandshake, 0);
  const int twin = (own ^ power) < topology.hosts() ? topology.delegate(own ^ power, 0) : -1;
  if (own >= power) {
    self.send(twin, aside, summary);
    co_await self.receive(twin, aside, summary);
    co_return;
  }
  if (twin >= 0) {
    NetBuffer theirs;
    co_await self.receive(twin, aside, theirs);
    summary = summarizer.merge({{summary.data(), theirs.data()}});
  }
  for (int bit = 1; bit < power; bit *= 2) {
    hosts[0] = own & ~bit;
    hosts[1] = own | bit;
    co_await trade(self, summarizer, hosts, bit, summary);
  }
  if (twin >= 0) self.send(twin, aside, summary);
}

struct MismatchReport {
  SignatureAndCount claim;
  StreamName device_stream;
};

// The group's first rank hears every rank's call, and fails the group with the story.
Coroutine explain(HierarchicalCollective& self) {
  const MultiHostGroup& group = self.group;
  const MatchKey key = self.key(Phase::kReportingMismatch, 0);
  const std::vector<Counts> own = counts_of(self.call(), group.rank, group.size);
  const SignatureAndCount claim = {self.call().signature, longest_segment(self.call())};
  self.send(0, key,
            NetBuffer::of(MismatchReport{claim, {device_stream_of(self.call())}}, own.data(),
                          own.size() * sizeof(Counts)));
  std::vector<NetBuffer> buffers(group.size);
  std::vector<SignatureAndCount> claims;
  for (int rank = 0; rank < group.size; ++rank) {
    co_await self.receive(rank, key, buffers[rank]);  // Other ranks wait here for the failure.
    claims.push_back(buffers[rank].head<SignatureAndCount>());
  }
  std::string text = describe_signatures(claims, group.setup.global_ranks, group.loose_dtypes);
  const auto stream = [&](int rank) {
    return reinterpret_cast<const MismatchReport*>(buffers[rank].data())->device_stream.view();
  };
  if (text.empty())
    text = describe_streams(describe(group.global(claim.signature), longest_segment(self.call())),
                            group.setup.global_ranks, stream);
  const auto counts = [&](int rank) {
    return reinterpret_cast<const Counts*>(buffers[rank].data() + sizeof(MismatchReport));
  };
  self.fail_with_mismatch(
      text.empty() ? describe_counts(claim.signature.op, group.setup.global_ranks, counts) : text);
}

}  // namespace

Coroutine handshake(HierarchicalCollective& self, bool& finished) {
  const MultiHostGroup& group = self.group;
  const CallSummarizer summarizer = self.summarizer();
  const std::size_t local_ranks = group.members.size();
  const bool leads = group.members.rank() == 0;
  // The ranks of a host may disagree, so their slots have one size.
  const std::size_t slot = summarizer.most_bytes();
  const NetBuffer slots(local_ranks > 1 ? slot * (leads ? 1 + local_ranks : 1) : 0);
  const BufferList own_slot = BufferList::single(slots.data(), slot);
  NetBuffer summary = summarizer.own();
  if (local_ranks > 1) {
    slots.put(0, summary.data(), summary.bytes());
    const Call gather({Op::kGather}, own_slot,
                      leads ? BufferList::strided(slots.data() + slot, slot, slot) : BufferList());
    co_await self.on_host(gather);
    std::vector<const std::byte*> summaries;
    for (std::size_t i = 1; i <= local_ranks && leads; ++i)
      summaries.push_back(slots.data() + i * slot);
    if (leads) summary = summarizer.merge(summaries);
  }
  if (leads) co_await merge_over_hosts(self, summarizer, summary);
  if (local_ranks > 1) {
    if (leads) slots.put(0, summary.data(), summary.bytes());
    const Call broadcast({Op::kBroadcast}, own_slot, own_slot);
    co_await self.on_host(broadcast);
    summary = slots;
  }
  const CallSummarizer::Outcome outcome = summarizer.conclude(summary.data());
  if (outcome == CallSummarizer::Outcome::kDisagreed) co_await explain(self);
  finished = outcome == CallSummarizer::Outcome::kFinished;
}

}  // namespace stretto::detail
