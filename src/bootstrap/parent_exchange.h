#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "group/group_state.h"
#include "sched/runtime.h"
#include "transport/shm/group_block.h"

namespace stretto::detail {

// Lets the ranks of a subgroup find each other's blocks through their status pages, since they have
// met in the parent group already. The store is avoided because its server may be in a rank that
// has just died, and a child of that rank may keep its socket open, so that asking it would hang.
class ParentExchange final : public PeerMonitor {
 public:
  // Publishes `own` for as long as it lives. `parent_ranks` has each rank's number in the parent.
  // This rank gives the set-up up after `limit`.
  ParentExchange(Runtime& runtime, const GroupState& group, BlockAddress own,
                 const GroupState& parent, std::vector<int> parent_ranks, Duration limit);
  ~ParentExchange() override;
  ParentExchange(const ParentExchange&) = delete;
  ParentExchange& operator=(const ParentExchange&) = delete;

  // The block that this process has published as this rank's, if it has done so yet.
  std::optional<BlockAddress> find(const Process& process, int rank) const;

  // A rank that has destroyed the parent will never join the subgroup.
  PeerState state_of(int rank) override;
  // A signal handler or another thread may destroy this rank's own parent during the set-up.
  std::optional<Error> reason_to_give_up() override;

 private:
  StatusPage& page_;
  const GroupState& parent_;
  std::vector<int> parent_ranks_;
  std::uint64_t key_;
  int entry_ = 0;
  Duration limit_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace stretto::detail
