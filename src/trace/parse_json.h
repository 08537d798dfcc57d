#pragma once

// Streaming JSON input, for files that are too large to hold.

#include <string>
#include <string_view>

#include "trace/json.h"
#include "trace/source.h"

namespace stretto::detail::trace {

// Parses a whole text. The result is null if the text is not JSON, or is nested too deeply.
Json parse_json(std::string_view text, JsonStore& store);

// Reads a document into the visitor. Returns the reason if it could not be read to its end, and
// otherwise an empty text. Throws kInvalidArgument if an item is too large or nested too deeply.
std::string visit_json(const Source& source, JsonVisitor& visitor);

}  // namespace stretto::detail::trace
