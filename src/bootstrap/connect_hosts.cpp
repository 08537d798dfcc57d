#include "bootstrap/connect_hosts.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "base/interfaces.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "bootstrap/set_up_wait.h"
#include "transport/net/frame_engine.h"
#include "transport/ucx/ucx_engine.h"

namespace stretto::detail {
namespace {

// A rank may be slow to start, so the ranks wait for each other between these attempts.
constexpr int kGreetingAttempts = 3;
constexpr Duration kGreetingTime = std::chrono::seconds(3);
constexpr std::size_t kMaxComplaintsShown = 4;

// What each rank tells the others before an engine is chosen.
struct EngineOffer {
  std::string encode() const { return cat(static_cast<int>(asked_for), has_ucx ? 1 : 0, text); }
  static EngineOffer decode(const std::string& encoded) {
    return {static_cast<NetworkChoice>(encoded[0] - '0'), encoded[1] == '1', encoded.substr(2)};
  }

  NetworkChoice asked_for = NetworkChoice::kAny;
  bool has_ucx = false;
  std::string text = {};  // The address of its UCX worker, or the reason why it has none.
};

// Why the group does not use UCX.
struct Obstacle {
  int rank;
  std::string text;  // A sentence.
};

class HostConnector {
 public:
  HostConnector(GroupState& group, Runtime& runtime, const HostConnection& means,
                std::shared_ptr<Network>& network)
      : group_(group), runtime_(runtime), means_(means), network_(network) {
    interface_ = name_of_interface(means.interface);
    if (interface_.empty() && !means.settings.pretend_hosts.empty()) interface_ = "lo";
  }

  void run() {
    for (const std::string& offer : means_.all_gather(make_offer().encode())) {
      offers_.push_back(EngineOffer::decode(offer));
    }
    const std::optional<int> wants_ucx = first_to_ask_for(NetworkChoice::kUcx);
    if (const std::optional<int> wants_gloo = first_to_ask_for(NetworkChoice::kGloo)) {
      const std::string setting = cat("STRETTO_NETWORK is gloo on ", name(*wants_gloo), ", but ");
      if (wants_ucx) {
        throw fail_set_up(group_, ErrorKind::kMismatch, *wants_gloo,
                          cat(setting, "ucx on ", name(*wants_ucx)));
      }
      if (!means_.connect || !means_.spec.prefers_ucx) {
        throw fail_set_up(group_, ErrorKind::kSystem, *wants_gloo,
                          setting + "Gloo is there only for groups that PyTorch makes");
      }
    } else if (const std::optional<Obstacle> obstacle = try_ucx()) {
      if (wants_ucx || !means_.connect) {
        throw fail_set_up(
            group_, ErrorKind::kSystem, obstacle->rank,
            cat(obstacle->text, wants_ucx ? " STRETTO_NETWORK=ucx allows no other engine."
                                          : " Without UCX, a group can span hosts only if it is "
                                            "made with group_from_mpi."));
      }
      if (network_ && group_.rank() == 0) {
        warn(cat(where_in_set_up(group_), ": ", obstacle->text, " Trying Gloo instead."));
      }
    } else {
      return;
    }
    ucx_engine_.reset();
    network_.reset();
    start(make_frame_engine(connect_library(), group_.rank(), group_.size()));
  }

 private:
  std::string name(int rank) const { return cat("rank ", group_.global(rank)); }

  EngineOffer make_offer() {
    const NetworkChoice asked_for = means_.settings.network;
    if (asked_for == NetworkChoice::kGloo ||
        (asked_for == NetworkChoice::kAny && !means_.spec.prefers_ucx)) {
      return {asked_for, false, "STRETTO_NETWORK is not ucx there"};
    }
    try {
      ucx_engine_ =
          std::make_unique<UcxEngine>(UcxLibrary::load(means_.spec.bundled_ucx), interface_);
      return {asked_for, true, ucx_engine_->own_address()};
    } catch (const Error& error) {
      return {asked_for, false, error.what()};
    }
  }

  std::optional<int> first_to_ask_for(NetworkChoice choice) const {
    const auto offer = std::ranges::find(offers_, choice, &EngineOffer::asked_for);
    if (offer == offers_.end()) return std::nullopt;
    return static_cast<int>(offer - offers_.begin());
  }

  std::optional<Obstacle> try_ucx() {
    std::vector<std::string> addresses;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (!offers_[rank].has_ucx) {
        return Obstacle{
            rank, cat(name(rank), " could not connect through UCX: ", offers_[rank].text, ".")};
      }
      addresses.push_back(offers_[rank].text);
    }
    ucx_engine_->set_addresses(group_.rank(), std::move(addresses));
    start(std::move(ucx_engine_));
    std::optional<Obstacle> obstacle = greet_neighbours();
    for (int attempt = 1; obstacle && attempt < kGreetingAttempts; ++attempt) {
      obstacle = greet_neighbours();
    }
    return obstacle;
  }

  // UCX connects on first use, so a wrong interface would show only later, and look like a death.
  // So each rank waits to hear from its two neighbours in the ring of all ranks. That tries every
  // host, since each has a rank whose neighbour is on another.
  std::optional<Obstacle> greet_neighbours() {
    const std::array<int, 2> neighbours = network_->first_neighbours();
    std::vector<int> silent(neighbours.begin(), neighbours.end());
    const auto is_refused = [&](int rank) { return !network_->connection_to(rank).is_open; };
    Stopwatch waited;
    await_ranks(group_, runtime_, [&] {
      std::erase_if(silent, [&](int rank) { return network_->has_heard_from(rank); });
      const bool gives_up =
          waited.elapsed() > kGreetingTime || std::ranges::any_of(silent, is_refused);
      return gives_up ? std::vector<int>() : silent;
    });
    const std::vector<std::string> complaints = means_.all_gather(
        silent.empty() ? ""
                       : cat(name(group_.rank()), " could not connect to ", name(silent[0]),
                             " from ", describe_ucx_devices(interface_)));
    std::vector<int> ranks = iota(group_.size());
    std::erase_if(ranks, [&](int rank) { return complaints[rank].empty(); });
    if (ranks.empty()) return std::nullopt;
    ranks.resize(std::min(ranks.size(), kMaxComplaintsShown));
    std::string text = "through UCX";
    for (const int rank : ranks) text += cat(", ", complaints[rank]);
    return Obstacle{ranks[0], text +
                                  ". UCX_NET_DEVICES chooses the interface, and under PyTorch so "
                                  "does GLOO_SOCKET_IFNAME."};
  }

  std::unique_ptr<TwoSided> connect_library() {
    try {
      return means_.connect(means_.key, means_.all_gather);
    } catch (const Error& error) {
      if (!group_.has_ended()) throw_if_a_peer_is_to_blame(group_);
      throw fail_set_up(group_, error.kind(), group_.rank(),
                        cat(name(group_.rank()), " ", error.what()));
    }
  }

  void start(std::unique_ptr<NetEngine> engine) {
    network_ = runtime_.owning(
        new Network(runtime_.doorbell(), std::move(engine), group_.rank(), group_.size()));
    network_->start(&runtime_.status());
  }

  GroupState& group_;
  Runtime& runtime_;
  const HostConnection& means_;
  std::shared_ptr<Network>& network_;
  std::string interface_;
  std::unique_ptr<UcxEngine> ucx_engine_;
  std::vector<EngineOffer> offers_;
};

}  // namespace

void connect_hosts(GroupState& group, Runtime& runtime, const HostConnection& means,
                   std::shared_ptr<Network>& network) {
  HostConnector(group, runtime, means, network).run();
  runtime.add_exit_hook(network);
}

}  // namespace stretto::detail
