#pragma once

#include "runtime/operation.h"

namespace stretto::detail {

class Runtime;

// Advances `goal` until it is done, and the runtime's tasks with it. Spins, then sleeps, and every
// tick looks for failures, deadlocks and interrupts. If it throws, `goal` has given up.
void block_on(Runtime& runtime, Operation& goal);

}  // namespace stretto::detail
