#pragma once

#include <string>

#include "stretto/export.h"

namespace stretto::detail {

// A stream is the address of its one copy of the name. Null is no stream.
using StreamId = const std::string*;

inline constexpr std::size_t kLongestStreamName = 200;

STRETTO_API StreamId intern_stream(const std::string& name);

// The calling thread's stream.
STRETTO_API StreamId current_stream();

// Returns the previous one.
STRETTO_API StreamId set_current_stream(StreamId stream);

}  // namespace stretto::detail
