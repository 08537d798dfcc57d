#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/host.h"
#include "bootstrap/liveness_probe.h"
#include "group/group_state.h"
#include "shm/endpoint.h"
#include "transport/shm/group_block.h"

namespace stretto::detail {

// All that the other ranks need in order to reach a rank of a new group.
struct PeerAddress {
  // Every release's encoding starts with the protocol and the nonce, so that ranks of different
  // releases can tell each other so.
  std::string encode() const;
  static PeerAddress decode(const std::string& encoded);

  // Why this rank can never form a group with the one that has this address, if it cannot.
  std::optional<std::string> conflict_with(const GroupState& group, int rank) const;

  std::string protocol{kProtocol};
  BlockAddress block = {};
  ShmAddress process = {};
  int group_size = 0;
  HostIdentity host = {};
  std::uint64_t confirms = 0;  // See StoreExchange.
  int first_local_rank = 0;    // The lowest rank on its host. It is known once `confirms` is.
  SocketAddress probe = {};
  bool has_tried_to_listen = false;  // For `probe`. A rank does so once it has seen another host.
  int failed_attempts = 0;  // The earlier set-ups of this name that have failed in its process.
};

}  // namespace stretto::detail
