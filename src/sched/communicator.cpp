#include "sched/communicator.h"

#include <algorithm>

#include "base/errors.h"

namespace stretto::detail {

Setup part_of(const Setup& whole, const std::vector<int>& ranks) {
  Setup part = {.runtime = whole.runtime,
                .rank = static_cast<int>(std::ranges::find(ranks, whole.rank) - ranks.begin()),
                .size = static_cast<int>(ranks.size()),
                .options = whole.options,
                .network = whole.network};
  for (const int member : ranks) {
    if (member < 0 || member >= whole.size) {
      reject("subgroup: rank ", member, " is out of range; the group has ranks 0 to ",
             whole.size - 1);
    }
    if (std::ranges::count(ranks, member) > 1)
      reject("subgroup: rank ", member, " is listed twice");
    part.global_ranks.push_back(whole.global_ranks[member]);
    part.known.push_back(whole.known[member]);
    if (whole.network) part.addresses.push_back(whole.addresses[member]);
  }
  if (part.rank == part.size) reject("subgroup: rank ", whole.rank, " is not one of its members");
  return part;
}

}  // namespace stretto::detail
