#pragma once

// Reads a pickle of protocol 2 to 5 that holds only plain data. It runs nothing.
//
// Python's own unpicklers are not used. The one in C allocates as much memory as any index in the
// file asks for, the one in Python takes minutes for a large job's dumps, and neither gives what
// precedes a torn tail.

#include <string>

#include "trace/json.h"
#include "trace/source.h"

namespace stretto::detail::trace {

inline constexpr char kFirstByteOfPickle = '\x80';

// As visit_json. It also throws if the pickle is damaged, or names a class or a function.
std::string visit_pickle(const Source& source, JsonVisitor& visitor);

}  // namespace stretto::detail::trace
