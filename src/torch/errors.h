#pragma once

#include <exception>

#include "stretto/error.h"

namespace stretto::adapter {

// A ValueError for a bad argument, and a DistBackendError for everything else.
std::exception_ptr to_torch(const Error& error);

[[noreturn]] void throw_to_torch(const Error& error);

// Every entrance from PyTorch goes through here.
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

// From now on only the calling thread gets errors. Python kills any other that returns to it during
// its shutdown, which aborts the process from inside PyTorch's bindings; so they block for good.
void silence_other_threads();

}  // namespace stretto::adapter
