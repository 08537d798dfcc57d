#pragma once

#include <string>
#include <vector>

#include "bootstrap/bootstrap.h"

namespace stretto::detail {

// A subgroup that takes its parent's place, and so has its options.
GroupParts bootstrap_successor(const GroupParts& parent, const std::vector<int>& members,
                               Duration limit = kForever);

// The group of those ranks of `parent` that have not been lost, in their old order. All of them
// call it. If no rank has been lost, it throws the parent's failure.
//
// A rank may die while the new group is being set up, so that the set-up succeeds on some ranks and
// fails on others. Rounds of consensus therefore alternate with set-ups. Each round decides who is
// left, and whether all of them have just set the group up. A rank returns only after a round that
// says so, and thus all that return have the same group.
GroupParts bootstrap_survivors(const GroupParts& parent);

// "dp:shrunk", however often the group "dp" has been shrunk.
std::string name_after_shrinking(const std::string& name);

}  // namespace stretto::detail
