#include "bootstrap/bootstrap.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <new>
#include <utility>

#include "base/errors.h"
#include "base/numbers.h"
#include "bootstrap/connect_hosts.h"
#include "bootstrap/crossovers.h"
#include "bootstrap/parent_exchange.h"
#include "bootstrap/peer_address.h"
#include "bootstrap/set_up_wait.h"
#include "bootstrap/store_exchange.h"
#include "coll/hier/hierarchical_collective.h"
#include "group/supervisor.h"

namespace stretto::detail {
namespace {

// The steps that all ways of setting a group up have in common.
class Bootstrap {
 public:
  explicit Bootstrap(GroupSpec spec) : settings_(Settings::read()) {
    if (spec.size < 1 || spec.size > kMaxRanks) {
      reject("a group's size must be from 1 to ", kMaxRanks, ", not ", spec.size);
    }
    if (spec.rank < 0 || spec.rank >= spec.size) {
      reject("rank ", spec.rank, " is out of range; the group has ranks 0 to ", spec.size - 1);
    }
    if (spec.global_ranks.empty()) spec.global_ranks = iota(spec.size);
    parts_.state =
        std::make_unique<GroupState>(spec.rank, spec.global_ranks, spec.options, settings_);
    parts_.spec = std::move(spec);
  }

  GroupState& group() const { return *parts_.state; }
  Runtime& runtime() const { return *runtime_; }
  ShmPeers& local() const { return *parts_.shm_peers; }

  // Runs `steps`. Whatever they throw fails the group, so that the peers hear of it.
  void run(const std::function<void()>& steps) const {
    try {
      steps();
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInvalidArgument) throw;
      throw give_up(error);
    } catch (const std::bad_alloc&) {
      throw give_up(as_error(std::current_exception()));
    } catch (...) {
      const int rank = group().rank();
      fail_set_up(group(), ErrorKind::kAborted, rank,
                  cat("rank ", group().global(rank), " gave up"));
      throw;
    }
  }

  // Starts the runtime if this is the process's first group, and allocates this rank's block.
  PeerAddress make_own_address() {
    runtime_ = &parts_.spec.runtime();
    runtime_->check_not_forked();
    runtime_->release_retired();
    parts_.shm_peers =
        std::make_unique<ShmPeers>(*runtime_, group(), settings_, parts_.spec.takes_cuda);
    return {.block = local().address(),
            .process = runtime_->endpoint().address(),
            .group_size = group().size(),
            .host = identify_host(settings_, group().global(group().rank()))};
  }

  void make_network(const std::string& interface, const Connect& connect, const std::string& key,
                    const AllGather& all_gather) {
    connect_hosts(group(), *runtime_, {parts_.spec, settings_, interface, connect, key, all_gather},
                  new_network_);
    use_network(new_network_, iota(group().size()));
  }

  void use_network(std::shared_ptr<Network> network, std::vector<int> addresses) {
    parts_.net = std::make_unique<NetTransport>(*runtime_, group(), local(), std::move(network),
                                                std::move(addresses));
  }

  // `try_pair(rank)` is called for each rank on this host until the two have paired.
  // `await` is await_ranks or await_ranks_as_task.
  void pair_on_host(const std::function<void(int rank)>& try_pair,
                    decltype(await_ranks) await = await_ranks) const {
    await(group(), *runtime_, [&] {
      for (const int rank : group().local_ranks()) {
        if (!local().is_paired(rank)) try_pair(rank);
      }
      return local().poll_pairing();
    });
  }

  // Builds the transport of this host, and agrees with all ranks on the group's id and settings.
  void finish() {
    std::vector<RankResources> resources;
    std::uint64_t loose_dtypes = 0;
    std::uint64_t refuses_cuda = 0;
    for (const int rank : group().local_ranks()) {
      resources.push_back(local()[rank].block->resources);
      if (local()[rank].block->loose_dtypes) loose_dtypes = 1;
      if (!local()[rank].block->takes_cuda) refuses_cuda = 1;
    }
    Tuning tuning = Tuning::derive(resources);
    if (parts_.net) {
      const NetEngine::Traits& engine = parts_.net->network()->traits();
      tuning.max_chunk = engine.chunk_bytes;
      // What the engine copies in any case need not wait for the check.
      tuning.early = std::clamp(engine.copied_bytes, tuning.early, engine.chunk_bytes);
    }
    if (parts_.spec.adjust_tuning != nullptr) parts_.spec.adjust_tuning(tuning, group().size());
    parts_.shm = std::make_unique<ShmTransport>(*runtime_, group(), local(), tuning);
    parts_.shm->channel_of(nullptr);
    if (!parts_.net && parts_.spec.adjust_tuning == nullptr)
      find_crossovers(*parts_.shm, resources);

    const std::uint64_t id = group().is_local(0) ? local()[0].block->proposed_id : 0;
    std::vector<std::uint64_t> agreed = {id, loose_dtypes, refuses_cuda};
    if (parts_.net) max_over_all_ranks(agreed);
    if (new_network_) compare_clocks();
    group().finish_set_up(agreed[0], agreed[1] != 0);
    parts_.all_ranks_take_cuda = agreed[2] == 0;
  }

  GroupParts take_parts() { return std::move(parts_); }

 private:
  Error give_up(const Error& cause) const {
    return Supervisor(group()).give_up({.where = where_in_set_up(group())}, cause);
  }

  void max_over_all_ranks(std::vector<std::uint64_t>& values) const {
    const BufferList list = BufferList::single(values.data(), values.size());
    const Call call({Op::kAllReduce, DType::kUInt64, ReduceOp::kMax}, list, list);
    call.site = site_of_set_up(*runtime_);
    Submission submission = {.kind = TaskKind::kCollective,
                             .needs_engine_threads = parts_.net->needs_engine_threads()};
    submission.call_sequence = std::make_unique<SingleCall>(call, group().size(), nullptr);
    submission.state_machine = std::make_unique<HierarchicalCollective>(
        parts_.shm->channel_of(nullptr), *parts_.net, *submission.call_sequence);
    runtime_->scheduler().submit(std::move(submission))->wait();
  }

  // Only each host's first rank measures, so that all records of one host have the same offset. It
  // compares its clock with its parent's in a binomial tree, to which the all-reduce has connected
  // it already.
  void compare_clocks() const {
    const auto parent_of = [](unsigned host) { return host - std::bit_floor(host); };
    const Topology& topology = group().topology();
    std::vector<std::uint64_t> offsets(topology.hosts());
    if (group().rank() == group().local_ranks()[0] && group().host() != 0) {
      const int parent = topology.delegate(static_cast<int>(parent_of(group().host())), 0);
      offsets[group().host()] = new_network_->clock_offset(parent).count();
    }
    max_over_all_ranks(offsets);
    Duration offset{};
    for (unsigned host = group().host(); host != 0; host = parent_of(host)) {
      offset += Duration(static_cast<std::int64_t>(offsets[host]));
    }
    runtime_->record().note_host_offset(offset);
  }

  Settings settings_;
  Runtime* runtime_ = nullptr;
  std::shared_ptr<Network> new_network_;
  GroupParts parts_;
};

// Makes a monitor one of the group's while the set-up lasts, or until `end`.
class MonitorScope {
 public:
  MonitorScope(GroupState& group, PeerMonitor& monitor) : group_(group), monitor_(monitor) {
    group.add_monitor(monitor);
  }
  ~MonitorScope() { end(); }
  MonitorScope(const MonitorScope&) = delete;
  MonitorScope& operator=(const MonitorScope&) = delete;

  void end() { group_.remove_monitor(monitor_); }

 private:
  GroupState& group_;
  PeerMonitor& monitor_;
};

class LauncherMonitor final : public PeerMonitor {
 public:
  explicit LauncherMonitor(std::function<ExitState(int rank)> ask) : ask_(std::move(ask)) {}

  PeerState state_of(int rank) override {
    return peer_state(ask_ ? ask_(rank) : ExitState::kRunning, PeerState::kActive);
  }

 private:
  std::function<ExitState(int rank)> ask_;
};

void adopt_known_processes(const Bootstrap& bootstrap, const GroupParts& related) {
  std::map<int, int> ranks;  // By global rank.
  for (int rank = 0; rank < bootstrap.group().size(); ++rank) {
    ranks[bootstrap.group().global(rank)] = rank;
  }
  for (const int theirs : related.state->local_ranks()) {
    const auto rank = ranks.find(related.state->global(theirs));
    if (rank != ranks.end()) {
      bootstrap.local().set_process(rank->second, (*related.shm_peers)[theirs].process);
    }
  }
}

// Returns the lowest rank on this rank's host. The addresses must be current.
int find_first_local_rank(GroupState& group, const std::vector<PeerAddress>& addresses) {
  for (int rank = 0; rank < group.size(); ++rank) {
    if (const auto conflict = addresses[rank].conflict_with(group, rank)) {
      throw fail_set_up(group, ErrorKind::kMismatch, rank, *conflict);
    }
  }
  for (int rank = 0; rank < group.rank(); ++rank) {
    const bool has_same_key = addresses[rank].host.key == addresses[group.rank()].host.key;
    if (has_same_key && is_served_here(addresses[rank].process)) return rank;
  }
  return group.rank();
}

// The addresses must be current.
void attach_local_processes(const Bootstrap& bootstrap, const std::vector<PeerAddress>& addresses) {
  std::vector<int> unattached = bootstrap.group().local_ranks();
  await_ranks(bootstrap.group(), bootstrap.runtime(), [&] {
    std::erase_if(unattached, [&](int rank) {
      const auto process = bootstrap.runtime().endpoint().attach(addresses[rank].process);
      if (!process) return false;  // It has not answered yet.
      if (!*process) throw fail_to_share_memory(bootstrap.group(), rank);
      bootstrap.local().set_process(rank, *process);
      return true;
    });
    return unattached;
  });
}

GroupSpec spec_of_subgroup(const GroupParts& parent, const std::vector<int>& ranks,
                           GroupOptions options, bool takes_cuda) {
  const GroupState& whole = *parent.state;
  std::vector<bool> listed(whole.size());
  for (const int rank : ranks) {
    if (rank < 0 || rank >= whole.size()) {
      reject("subgroup: rank ", rank, " is out of range; the group has ranks 0 to ",
             whole.size() - 1);
    }
    if (listed[rank]) reject("subgroup: rank ", rank, " is listed twice");
    listed[rank] = true;
  }
  if (!listed[whole.rank()]) reject("subgroup: rank ", whole.rank(), " is not one of its members");
  return {.rank = static_cast<int>(std::ranges::find(ranks, whole.rank()) - ranks.begin()),
          .size = static_cast<int>(ranks.size()),
          .options = std::move(options),
          .global_ranks = whole.global(ranks),
          .takes_cuda = takes_cuda,
          .runtime = [&runtime = parent.shm->runtime()]() -> Runtime& { return runtime; },
          .adjust_tuning = parent.spec.adjust_tuning};
}

}  // namespace

GroupParts bootstrap_through_store(GroupSpec spec, Store& store, const Connect& connect,
                                   const std::vector<const GroupParts*>& related) {
  RemoteWatch::OwnAddress own_network_address = std::exchange(spec.own_network_address, {});
  LauncherMonitor launcher(std::exchange(spec.state_at_launcher, {}));
  Bootstrap bootstrap(std::move(spec));
  GroupState& group = bootstrap.group();
  StoreExchange exchange(store, group, std::move(own_network_address));
  MonitorScope store_monitor(group, exchange);
  try {
    const MonitorScope launcher_monitor(group, launcher);
    bootstrap.run([&] {
      PeerAddress own = bootstrap.make_own_address();
      for (const GroupParts* other : related) adopt_known_processes(bootstrap, *other);
      group.set_topology(exchange.exchange(bootstrap.runtime(), bootstrap.local(), std::move(own)));
    });
  } catch (const Error& error) {
    const auto failure = group.peek_failure();
    if (failure && error.kind() == ErrorKind::kSystem) exchange.tell_late_ranks(*failure);
    throw;
  }
  // On one host shared memory reaches all ranks from here on, and the store may go away.
  if (!group.spans_hosts()) store_monitor.end();
  bootstrap.run([&] {
    if (group.spans_hosts()) {
      bootstrap.make_network(
          exchange.own_interface(), connect, exchange.key(),
          [&](const std::string& own) { return exchange.all_gather(bootstrap.runtime(), own); });
    }
    bootstrap.pair_on_host([](int /*rank*/) {});  // The exchange has paired them already.
    bootstrap.finish();
  });
  return bootstrap.take_parts();
}

GroupParts bootstrap_through_all_gather(GroupSpec spec, const AllGather& all_gather,
                                        const Connect& connect) {
  Bootstrap bootstrap(std::move(spec));
  GroupState& group = bootstrap.group();
  // Runs a step, and gathers its results. Nothing else reaches all ranks yet, so a rank whose step
  // fails sends its failure instead, behind a mark, and all ranks raise the first one.
  const auto on_all_ranks = [&](const std::function<std::string()>& step) {
    constexpr std::string_view kFailed = "failed ";
    std::string own;
    try {
      bootstrap.run([&] { own = step(); });
    } catch (const Error& error) {
      own = cat(kFailed, group.peek_failure().value_or(Failure{.text = error.what()}).encode());
    }
    std::vector<std::string> results = all_gather(own);
    for (const std::string& result : results) {
      if (result.starts_with(kFailed))
        throw group.fail(Failure::decode(result.substr(kFailed.size())));
    }
    return results;
  };

  std::vector<PeerAddress> addresses;
  for (const auto& encoded : on_all_ranks([&] { return bootstrap.make_own_address().encode(); })) {
    addresses.push_back(PeerAddress::decode(encoded));
  }
  std::vector<HostIdentity> hosts;
  for (const auto& first :
       on_all_ranks([&] { return cat(find_first_local_rank(group, addresses)); })) {
    hosts.push_back({std::stoull(first), addresses[hosts.size()].host.name});
  }
  on_all_ranks([&] {
    group.set_topology(Topology(hosts));
    attach_local_processes(bootstrap, addresses);
    return "";
  });
  if (group.spans_hosts()) {
    on_all_ranks([&] {
      bootstrap.make_network("", connect, "", all_gather);
      return "";
    });
  }
  bootstrap.run([&] {
    ShmPeers& local = bootstrap.local();
    bootstrap.pair_on_host(
        [&](int rank) { local.try_pair(rank, local[rank].process, addresses[rank].block); });
    bootstrap.finish();
  });
  return bootstrap.take_parts();
}

GroupParts bootstrap_subgroup(const GroupParts& parent, const std::vector<int>& ranks,
                              GroupOptions options, bool takes_cuda, Duration limit) {
  parent.shm->runtime().check_not_forked();
  Bootstrap bootstrap(spec_of_subgroup(parent, ranks, std::move(options), takes_cuda));
  GroupState& group = bootstrap.group();
  group.set_topology(parent.state->topology().subset(ranks));
  bootstrap.run([&] { bootstrap.make_own_address(); });
  ShmPeers& local = bootstrap.local();
  adopt_known_processes(bootstrap, parent);
  ParentExchange exchange(bootstrap.runtime(), group, local.address(), *parent.state, ranks, limit);
  if (group.spans_hosts()) {
    std::vector<int> addresses;
    addresses.reserve(ranks.size());
    for (const int rank : ranks) addresses.push_back(parent.net->address_of(rank));
    bootstrap.use_network(parent.net->network(), std::move(addresses));
  }
  const MonitorScope parent_monitor(group, exchange);
  bootstrap.run([&] {
    bootstrap.pair_on_host(
        [&](int rank) {
          const std::shared_ptr<Process>& process = local[rank].process;
          if (const auto block = exchange.find(*process, rank))
            local.try_pair(rank, process, *block);
        },
        await_ranks_as_task);
    bootstrap.finish();
  });
  return bootstrap.take_parts();
}

}  // namespace stretto::detail
