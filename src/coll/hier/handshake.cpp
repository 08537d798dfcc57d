// The handshake of a collective across hosts merges all ranks' summaries: at each host's first
// rank, then among those by recursive doubling, and back out. So all ranks know whether they made
// the same call before any writes its output, and a small call needs nothing else.

#include <bit>

#include "base/numbers.h"
#include "call/route.h"
#include "coll/hier/call_summary.h"
#include "coll/hier/hierarchical_collective.h"
#include "coll/hier/site_summary.h"

namespace stretto::detail {
namespace {

using Phase = HierarchicalCollective::Phase;

// Up to this many hosts, one step with all others is faster than recursive doubling.
constexpr int kMaxHostsAtOnce = 4;

// Sends `own` to the first ranks of these hosts, and gets the summary of each of the hosts.
Coroutine exchange_summaries(HierarchicalCollective& self, std::span<const int> hosts, MatchKey key,
                             NetBuffer own, std::vector<NetBuffer>& summaries) {
  for (const int host : hosts) {
    if (host != self.group().host()) self.send(self.group().topology().delegate(host, 0), key, own);
  }
  summaries.assign(hosts.size(), own);
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    if (hosts[i] != self.group().host())
      co_await self.receive(self.group().topology().delegate(hosts[i], 0), key, summaries[i]);
  }
}

// With many hosts it uses recursive doubling among the largest power of two of them. Each further
// host first sends its summary to a partner among those, and gets the result from it at the end.
template <class Summarizer>
Coroutine merge_over_hosts(HierarchicalCollective& self, Phase phase, const Summarizer& summarizer,
                           NetBuffer& summary) {
  const Topology& topology = self.group().topology();
  const int own = self.group().host();
  std::vector<int> hosts = iota(topology.hosts() <= kMaxHostsAtOnce ? topology.hosts() : 2);
  std::vector<NetBuffer> summaries;
  if (topology.hosts() <= kMaxHostsAtOnce) {
    co_await exchange_summaries(self, hosts, self.key(phase, 0), summary, summaries);
    summary = summarizer.merge(summaries);
    co_return;
  }
  const int power = static_cast<int>(std::bit_floor(static_cast<unsigned>(topology.hosts())));
  const MatchKey extra_key = self.key(phase, 0);
  const int extra_partner =
      (own ^ power) < topology.hosts() ? topology.delegate(own ^ power, 0) : -1;
  if (own >= power) {
    self.send(extra_partner, extra_key, summary);
    co_await self.receive(extra_partner, extra_key, summary);
    co_return;
  }
  if (extra_partner >= 0) {
    NetBuffer theirs;
    co_await self.receive(extra_partner, extra_key, theirs);
    summary = summarizer.merge(std::vector{summary, theirs});
  }
  for (int bit = 1; bit < power; bit *= 2) {
    hosts[0] = own & ~bit;
    hosts[1] = own | bit;
    co_await exchange_summaries(self, hosts, self.key(phase, bit), summary, summaries);
    summary = summarizer.merge(summaries);
  }
  if (extra_partner >= 0) self.send(extra_partner, extra_key, summary);
}

// Turns this rank's summary into the one of all ranks.
template <class Summarizer>
Coroutine merge_over_ranks(HierarchicalCollective& self, Phase phase, const Summarizer& summarizer,
                           NetBuffer& summary) {
  const GroupState& group = self.group();
  const std::size_t local_ranks = group.local_ranks().size();
  if (local_ranks == 1) {
    co_await merge_over_hosts(self, phase, summarizer, summary);
    co_return;
  }
  const bool leads = group.topology().local_rank_of(group.rank()) == 0;
  // The ranks of a host may have made different calls, so every summary gets a slot of one size.
  const std::size_t slot = summarizer.max_bytes();
  const NetBuffer slots = self.allocate(slot * (leads ? 1 + local_ranks : 1));
  const BufferList own_slot = BufferList::single(slots.data(), slot);
  slots.put(0, summary.data(), summary.bytes());
  const Call gather({Op::kGather}, own_slot,
                    leads ? BufferList::strided(slots.data() + slot, slot, slot) : BufferList());
  co_await self.on_host(gather);
  if (leads) {
    std::vector<NetBuffer> summaries;
    for (std::size_t i = 1; i <= local_ranks; ++i) {
      summaries.push_back(NetBuffer::borrowing(slots.data() + i * slot, slot));
    }
    summary = summarizer.merge(summaries);
    co_await merge_over_hosts(self, phase, summarizer, summary);
    slots.put(0, summary.data(), summary.bytes());
  }
  const Call broadcast({Op::kBroadcast}, own_slot, own_slot);
  co_await self.on_host(broadcast);
  summary = slots;
}

// A rank's Counts for each peer follow it, and then the SignatureAndCount of each upcoming Call.
struct MismatchReport {
  SignatureAndCount call;
  SiteText site;
};

NetBuffer make_report(const HierarchicalCollective& self) {
  const Call& call = self.programs_call();
  const std::vector<Counts> counts = counts_of(call, self.group().rank(), self.group().size());
  const MismatchReport report = {{call.signature, longest_segment(call)},
                                 text_of_site(call.site.index())};
  std::size_t at = sizeof report + counts.size() * sizeof(Counts);
  NetBuffer buffer(at + self.upcoming_calls().size() * sizeof(SignatureAndCount));
  buffer.put(0, &report, sizeof report);
  buffer.put(sizeof report, counts.data(), counts.size() * sizeof(Counts));
  for (const Call& upcoming : self.upcoming_calls()) {
    const SignatureAndCount entry = {upcoming.signature, longest_segment(upcoming)};
    buffer.put(std::exchange(at, at + sizeof entry), &entry, sizeof entry);
  }
  return buffer;
}

// Fused Calls are checked together, so the difference may be in a later one.
std::optional<Mismatch> compare_upcoming_calls(const GroupState& group,
                                               const std::vector<NetBuffer>& reports) {
  std::vector<SignatureAndCount> calls(group.size());
  for (std::size_t at = sizeof(MismatchReport) + group.size() * sizeof(Counts);;
       at += sizeof(SignatureAndCount)) {
    for (int rank = 0; rank < group.size(); ++rank) {
      if (at >= reports[rank].bytes()) return std::nullopt;
      calls[rank] = *reinterpret_cast<const SignatureAndCount*>(reports[rank].data() + at);
    }
    auto mismatch = compare_signatures(calls, group.global_ranks(), group.loose_dtypes());
    if (mismatch) return mismatch;
  }
}

// Every rank reports its call to the group's first rank, which fails the group with a description
// of the difference. The other ranks wait for that failure.
Coroutine report_mismatch(HierarchicalCollective& self) {
  const GroupState& group = self.group();
  const Call& call = self.programs_call();
  const MatchKey key = self.key(Phase::kReportingMismatch, 0);
  self.send(0, key, make_report(self));
  std::vector<NetBuffer> reports(group.size());
  std::vector<SignatureAndCount> calls;
  SitesByRank sites;
  for (int rank = 0; rank < group.size(); ++rank) {
    co_await self.receive(rank, key, reports[rank]);  // Only the first rank gets any.
    calls.push_back(reports[rank].head<MismatchReport>().call);
    sites[group.global(rank)] = reports[rank].head<MismatchReport>().site;
  }
  const auto counts = [&](int rank) {
    return reinterpret_cast<const Counts*>(reports[rank].data() + sizeof(MismatchReport));
  };
  auto mismatch = compare_signatures(calls, group.global_ranks(), group.loose_dtypes());
  if (!mismatch) mismatch = compare_counts(call.signature.op, group.global_ranks(), counts);
  if (!mismatch) mismatch = compare_upcoming_calls(group, reports);
  throw self.channel().fail_with(mismatch.value_or(Mismatch{{}, "the calls disagree"}), sites);
}

// The ranks tell each other their sites now, since some may be gone when an error needs them.
Coroutine note_parting(HierarchicalCollective& self) {
  const GroupState& group = self.group();
  const SiteSummarizer summarizer(group.size());
  NetBuffer summary = SiteSummarizer::own(group.global(group.rank()), self.call().site);
  co_await merge_over_ranks(self, Phase::kReportingSites, summarizer, summary);
  Channel& channel = self.channel();
  channel.transport().runtime().status().note_parting(
      describe_parting(channel.where(), SiteSummarizer::sites_in(summary)));
}

}  // namespace

Coroutine handshake(HierarchicalCollective& self, bool& finished) {
  const GroupState& group = self.group();
  const CallSummarizer summarizer = self.summarizer();
  std::vector<NetBuffer> summaries = {summarizer.own()};
  if (group.size() <= kMaxHostsAtOnce && group.size() == group.topology().hosts()) {
    // Every rank gets every summary, so the copy that merges them can be saved.
    const std::vector<int> hosts = iota(group.size());
    co_await exchange_summaries(self, hosts, self.key(Phase::kHandshake, 0), summaries[0],
                                summaries);
  } else {
    co_await merge_over_ranks(self, Phase::kHandshake, summarizer, summaries[0]);
  }
  const CallSummarizer::Conclusion conclusion = summarizer.conclude(summaries);
  if (conclusion.outcome == CallSummarizer::Outcome::kDisagreed) co_await report_mismatch(self);
  Channel& channel = self.channel();
  if (conclusion.different_lines && group.is_set_up() &&
      channel.partings.is_new_parting(channel.calls, *conclusion.different_lines)) {
    co_await note_parting(self);
  }
  finished = conclusion.outcome == CallSummarizer::Outcome::kFinished;
}

}  // namespace stretto::detail
