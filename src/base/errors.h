#pragma once

#include <exception>
#include <string_view>

#include "base/text.h"
#include "stretto/error.h"

namespace stretto::detail {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
  throw Error(ErrorKind::kInvalidArgument, cat(parts...));
}

// Throws kSystem: "could not <action>: <reason>", with the limit to raise where there is one.
[[noreturn]] void throw_system_error(std::string_view action, int error_number);

// Converts any exception to an Error. One that is not Stretto's gets the kind kAborted.
Error as_error(const std::exception_ptr& exception);

}  // namespace stretto::detail
