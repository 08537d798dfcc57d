#pragma once

// Programs recognise a failed barrier by the phrases in Gloo's message, so ours ends with them.

#include <chrono>
#include <string>

#include "group/failure.h"

namespace stretto::adapter {

// Each returns a further line for the message, or nothing. As in Gloo's, ranks are group ranks.
std::string gloo_on_barrier(const detail::Failure& failure);
std::string gloo_on_monitored_barrier(const detail::Failure& failure, int rank, bool wait_all_ranks,
                                      std::chrono::milliseconds limit);

}  // namespace stretto::adapter
