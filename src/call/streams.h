#pragma once

#include <string>

#include "stretto/export.h"

namespace stretto::detail {

// A stream is the address of its one copy of the name. Null is no stream.
using StreamId = const std::string*;

inline constexpr std::size_t kLongestStreamName = 200;

STRETTO_API StreamId intern_stream(const std::string& name);

// Read on every call. This model costs one load, where the default calls into the loader.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local StreamId thread_stream;

// The calling thread's stream.
STRETTO_API StreamId current_stream();

// Returns the previous one.
STRETTO_API StreamId set_current_stream(StreamId stream);

// Puts the calling thread's calls on a stream, or on none.
class OnStream {
 public:
  explicit OnStream(StreamId stream) : outer_(set_current_stream(stream)) {}
  ~OnStream() { set_current_stream(outer_); }
  OnStream(const OnStream&) = delete;
  OnStream& operator=(const OnStream&) = delete;

 private:
  StreamId outer_;
};

}  // namespace stretto::detail
