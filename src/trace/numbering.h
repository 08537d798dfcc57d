#pragma once

// Numbers the calls of a profile, so that a collective has the same number on all of its ranks.

#include "trace/trace.h"

namespace stretto::detail::trace {

// Gives each call that has no number the next on its channel.
void number_in_order(RankTrace& rank);

// A backend may number a group's transfers and collectives with one counter, which then differs
// among the ranks. This numbers the collectives of such groups from the start of the profile.
void number_collectives_apart(Trace& trace);

}  // namespace stretto::detail::trace
