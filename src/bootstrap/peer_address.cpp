#include "bootstrap/peer_address.h"

#include <iomanip>
#include <sstream>

#include "base/text.h"

namespace stretto::detail {

std::string PeerAddress::encode() const {
  return cat(protocol, " ", block.nonce, " ", process.id, " ", process.secret, " ", block.offset,
             " ", group_size, " ", host.key, " ", confirms, " ", std::quoted(host.name), " ",
             std::quoted(probe.host), " ", std::quoted(probe.port), " ", has_tried_to_listen, " ",
             failed_attempts, " ", first_local_rank);
}

PeerAddress PeerAddress::decode(const std::string& encoded) {
  PeerAddress address;
  std::istringstream in(encoded);
  in.imbue(std::locale::classic());
  in >> address.protocol >> address.block.nonce >> address.process.id >> address.process.secret >>
      address.block.offset >> address.group_size >> address.host.key >> address.confirms >>
      std::quoted(address.host.name) >> std::quoted(address.probe.host) >>
      std::quoted(address.probe.port) >> address.has_tried_to_listen >> address.failed_attempts >>
      address.first_local_rank;
  return address;
}

std::optional<std::string> PeerAddress::conflict_with(const GroupState& group, int rank) const {
  const std::string peer = cat("rank ", group.global(rank));
  if (protocol != kProtocol) {
    return cat(peer, " runs Stretto ", protocol, ", but this rank runs ", kProtocol);
  }
  if (group_size != group.size()) {
    return cat(peer, " expects ", group_size, " ranks, but rank ", group.global(group.rank()),
               " expects ", group.size());
  }
  return std::nullopt;
}

}  // namespace stretto::detail
