#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "bootstrap/liveness_probe.h"
#include "bootstrap/peer_address.h"

namespace stretto::detail {

// Notices the death of a rank on another host during a set-up through a store. Each rank watches
// the next such rank that has arrived, so every rank is watched by a probe or through shared
// memory.
class RemoteWatch {
 public:
  using OwnAddress = std::function<std::string(const std::string& peer)>;

  explicit RemoteWatch(OwnAddress own_address) : own_address_(std::move(own_address)) {}

  // Listens if that has become possible, and greets new watchers. `peer` is the rank to watch.
  // Returns true if it has changed `own`, which must then be published again.
  bool serve(PeerAddress& own, const PeerAddress& peer);

  // The last result of `own_address`.
  const std::string& own_interface() const { return own_interface_; }

  // Starts to watch this rank at this address, unless it does already. Returns false if no probe is
  // open there, in which case the address is worth reading from the store again.
  bool watch(int rank, const PeerAddress& address);

  // `is_current` says that the address which is being watched is known to be of this set-up.
  bool has_died(int rank, bool is_current);

 private:
  struct Watched {
    std::uint64_t nonce;
    ProbeWatcher watcher;
  };

  OwnAddress own_address_;
  std::optional<std::string> tried_with_;  // The last argument of `own_address_`.
  std::string own_interface_;
  std::optional<ProbeListener> listener_;
  std::map<int, Watched> watched_;  // By rank.
};

}  // namespace stretto::detail
