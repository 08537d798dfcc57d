#include "group/topology.h"

#include <cstdint>
#include <map>

namespace stretto::detail {

Topology::Topology(const std::vector<HostIdentity>& host_of_rank) {
  std::map<std::uint64_t, int> numbers;
  for (int rank = 0; rank < std::ssize(host_of_rank); ++rank) {
    const auto [entry, is_new] = numbers.try_emplace(host_of_rank[rank].key, hosts());
    const int host = entry->second;
    if (is_new) {
      members_.emplace_back();
      names_.push_back(host_of_rank[rank].name);
    }
    hosts_.push_back(host);
    local_ranks_.push_back(static_cast<int>(members_[host].size()));
    members_[host].push_back(rank);
  }
}

Topology Topology::subset(const std::vector<int>& ranks) const {
  std::vector<HostIdentity> host_of_rank;
  host_of_rank.reserve(ranks.size());
  for (const int rank : ranks) {
    host_of_rank.push_back({static_cast<std::uint64_t>(host_of(rank)), name_of(host_of(rank))});
  }
  return Topology(host_of_rank);
}

}  // namespace stretto::detail
