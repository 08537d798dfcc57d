#include "hosts/net_bootstrap.h"

#include <thread>

#include "base/errors.h"
#include "base/host.h"
#include "base/numbers.h"
#include "collectives/rendezvous.h"
#include "collectives/shm_bootstrap.h"
#include "hosts/multi_host_group.h"

namespace stretto::detail {
namespace {

struct PeerAddress {
  Text<32> protocol;
  std::uint64_t host_key = 0;
  ShmAddress address;
  Text<96> host_name;
};

class NetBootstrap {
 public:
  explicit NetBootstrap(Setup& setup)
      : setup_(setup),
        network_(*setup.network),
        settings_(Settings::read()),
        timeout_(settings_.timeout.value_or(limit_from(setup.options.timeout))) {}

  void exchange_cards() {
    const HostIdentity own = identify_host(settings_, setup_.global_ranks[setup_.rank]);
    const NetBuffer card = NetBuffer::of(
        PeerAddress{kProtocol, own.key, setup_.runtime->endpoint().address(), {own.name}});
    for (int rank = 0; rank < setup_.size; ++rank) network_.send(rank, {0, MatchKey::kCard}, card);
    std::map<std::uint64_t, int> numbers;
    for (int rank = 0; rank < setup_.size; ++rank) {
      const NetBuffer buffer =
          await(rank, [&] { return network_.take(rank, {0, MatchKey::kCard}); });
      const PeerAddress theirs =
          buffer.bytes() == sizeof(PeerAddress) ? buffer.head<PeerAddress>() : PeerAddress();
      if (theirs.protocol.view() != kProtocol)
        fail(ErrorKind::kMismatch, rank,
             cat(" runs Stretto ", theirs.protocol.view(), ", but this rank runs ", kProtocol));
      network_.hosts.push_back({numbers.try_emplace(theirs.host_key, numbers.size()).first->second,
                                std::string(theirs.host_name.view())});
      setup_.known[rank] =
          theirs.host_key == own.key
              ? await(rank, [&] { return setup_.runtime->endpoint().attach(theirs.address); })
              : nullptr;
      if (theirs.host_key == own.key && !setup_.known[rank])
        fail(ErrorKind::kSystem, rank, " is on this host, but is gone or runs as another user");
    }
  }

  // Each host's first rank does it, so that a host's ranks keep one time.
  void compare_clocks() {
    const Topology topology = topology_of(setup_);
    const std::vector<int>& local_ranks = topology.members(topology.host_of(setup_.rank));
    if (setup_.rank == local_ranks[0]) {
      const NetBuffer offset =
          NetBuffer::of(setup_.rank == 0 ? Duration() : network_.clock_offset(0));
      for (const int rank : local_ranks) network_.send(rank, {0, MatchKey::kClock}, offset);
    }
    const NetBuffer offset =
        await(local_ranks[0], [&] { return network_.take(local_ranks[0], {0, MatchKey::kClock}); });
    setup_.runtime->record().note_host_offset(offset.head<Duration>());
  }

 private:
  [[noreturn]] void fail(ErrorKind kind, int rank, const std::string& text) const {
    throw Error(kind, cat("group ", quote(setup_.options.name), ", set-up: rank ",
                          setup_.global_ranks[rank], text));
  }

  template <class StepMode>
  std::invoke_result_t<StepMode>::value_type await(int rank, StepMode look) const {
    const auto start = Clock::now();
    for (Duration pause = std::chrono::microseconds(20);; pause = std::min(pause * 5 / 4, kTick)) {
      const bool lost = network_.peer(rank).lost;
      if (auto found = look()) return *found;
      if (lost) fail(ErrorKind::kRankLost, rank, " died or exited");
      if (Clock::now() - start > timeout_)
        fail(ErrorKind::kTimeout, rank, cat(" has not answered in ", seconds(timeout_)));
      if (pause == kTick) setup_.runtime->hooks().check_interrupt();
      std::this_thread::sleep_for(pause);
    }
  }

  Setup& setup_;
  Network& network_;
  Settings settings_;
  Duration timeout_;
};

}  // namespace

void introduce(Setup& setup, std::unique_ptr<NetEngine> engine) {
  Runtime& runtime = *setup.runtime;
  setup.network =
      runtime.owning(new Network(runtime.doorbell(), std::move(engine), setup.rank, setup.size));
  runtime.on_end([weak = std::weak_ptr(setup.network)](ExitState end, bool now) {
    const auto network = weak.lock();
    if (network) network->announce(end, now);
    if (network && now) network->stop();
  });
  setup.store = nullptr;
  setup.addresses = iota(setup.size);
  NetBootstrap introduction(setup);
  introduction.exchange_cards();
  introduction.compare_clocks();
}

}  // namespace stretto::detail
