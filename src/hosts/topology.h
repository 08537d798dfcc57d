#pragma once

#include <map>
#include <vector>

namespace stretto::detail {

// Which of a group's ranks share a host. Hosts are numbered in the order of their first ranks.
class Topology {
 public:
  // Ranks with equal marks share one.
  explicit Topology(const std::vector<int>& marks) {
    std::map<int, int> numbers;
    for (const int mark : marks) {
      const int host = numbers.try_emplace(mark, hosts()).first->second;
      if (host == hosts()) members_.emplace_back();
      local_ranks_.push_back(static_cast<int>(members_[host].size()));
      members_[host].push_back(static_cast<int>(hosts_.size()));
      hosts_.push_back(host);
    }
  }

  int hosts() const { return static_cast<int>(members_.size()); }
  int host_of(int rank) const { return hosts_[rank]; }
  // Its rank among those of its host.
  int local_rank_of(int rank) const { return local_ranks_[rank]; }
  const std::vector<int>& members(int host) const { return members_[host]; }
  // A host's ranks take turns at acting for it, so that the work and the connections are shared.
  int delegate(int host, std::size_t turn) const {
    return members_[host][turn % members_[host].size()];
  }

 private:
  std::vector<int> hosts_;
  std::vector<int> local_ranks_;
  std::vector<std::vector<int>> members_;
};

}  // namespace stretto::detail
