#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "base/host.h"

namespace stretto::detail {

// Which of a group's ranks share a host. Hosts are numbered in the order of their first ranks.
class Topology {
 public:
  // Takes the host of each rank.
  explicit Topology(const std::vector<HostIdentity>& host_of_rank);

  // The topology of the group that consists of these ranks, in this order.
  Topology subset(const std::vector<int>& ranks) const;

  int hosts() const { return static_cast<int>(members_.size()); }
  int host_of(int rank) const { return hosts_[rank]; }
  const std::string& name_of(int host) const { return names_[host]; }
  // The ranks of a host, in ascending order.
  const std::vector<int>& members(int host) const { return members_[host]; }
  // A rank's position among the members of its host.
  int local_rank_of(int rank) const { return local_ranks_[rank]; }
  // The rank that acts for a host. Its ranks take turns, which spreads the work and the traffic.
  int delegate(int host, std::size_t turn) const {
    return members_[host][turn % members_[host].size()];
  }

 private:
  std::vector<int> hosts_;
  std::vector<int> local_ranks_;
  std::vector<std::vector<int>> members_;
  std::vector<std::string> names_;
};

}  // namespace stretto::detail
