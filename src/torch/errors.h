#pragma once

#include <exception>

#include "stretto/error.h"

namespace stretto::adapter {

// A ValueError for a bad argument, and a DistBackendError for everything else.
std::exception_ptr to_torch(const Error& error);

[[noreturn]] void throw_to_torch(const Error& error);

// Runs `body`, and rethrows an Error as PyTorch's kind. Every call from PyTorch needs this.
template <class Body>
decltype(auto) guarded(Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw_to_torch(error);
  }
}

// Whether the failure of a group has been thrown to the program since this was last called.
bool take_whether_failure_was_raised();

// From now on only the calling thread gets errors. Any other thread blocks for good instead. Python
// would kill it if it returned during the shutdown, and inside PyTorch's bindings that aborts the
// process.
void silence_other_threads();

}  // namespace stretto::adapter
