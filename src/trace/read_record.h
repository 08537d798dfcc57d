#pragma once

#include "trace/builder.h"
#include "trace/source.h"

namespace stretto::detail::trace {

// Reads a file that starts with record::kMagic. Throws kInvalidArgument if nothing can be used.
RankTrace read_record(const Source& source, TraceBuilder& builder);

}  // namespace stretto::detail::trace
