#pragma once

#include <memory>

#include "sched/communicator.h"

namespace stretto::detail {

// Under STRETTO_TRACE, a Communicator that adds each call's details and times to the record and
// passes it on to `inner`. Otherwise `inner` itself, so that no call pays for what is switched off.
std::shared_ptr<Communicator> with_recorder(std::shared_ptr<Communicator> inner);

}  // namespace stretto::detail
