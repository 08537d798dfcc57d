#pragma once

#include "trace/trace.h"

namespace stretto::detail::trace {

// The elements that this rank gives to, or takes from, the one in that place.
std::uint64_t given_to(const Trace& trace, Party party, int place);
std::uint64_t taken_from(const Trace& trace, Party party, int place);

// How the parties to one collective differ, in what their format tells; empty if they do not.
std::string disagreement_among(const Trace& trace, std::span<const Party> parties);

// A send and the receive that takes it. Either may be missing.
struct Delivery {
  Party send;
  Party receive;
};

// Pairs transfers by group, ranks and tag, first in first out. Where a record has wrapped, they are
// counted from the last that finished on both sides.
std::vector<Delivery> deliveries_in(const Trace& trace);

std::string disagreement_in(const Trace& trace, const Delivery& delivery);

}  // namespace stretto::detail::trace
