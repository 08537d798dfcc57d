#pragma once

#include <string>
#include <string_view>

#include "base/text.h"
#include "stretto/export.h"

namespace stretto::detail {

// A stream is identified by the address of the one interned copy of its name. Null means no stream.
using StreamId = const std::string*;

inline constexpr std::size_t kLongestStreamName = 200;

// A stream's name in shared memory or in a message.
using StreamName = Text<kLongestStreamName + 8>;

inline std::string_view name_of(StreamId stream) {
  return stream != nullptr ? *stream : std::string_view();
}

STRETTO_API StreamId intern_stream(const std::string& name);

// The calling thread's stream, which every call reads. This TLS model costs one load, where the
// default calls into the loader.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local StreamId thread_stream;

// The calling thread's stream.
STRETTO_API StreamId current_stream();

// Returns the previous stream.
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
