#include "call/streams.h"

#include <mutex>
#include <set>
#include <utility>

#include "base/errors.h"

namespace stretto::detail {

[[gnu::tls_model("initial-exec")]] constinit thread_local StreamId thread_stream = nullptr;

StreamId intern_stream(const std::string& name) {
  if (name.empty() || name.size() > kLongestStreamName || name.find('\0') != std::string::npos) {
    reject("a stream's name needs 1 to ", kLongestStreamName, " bytes, none of them zero, but ",
           quote(name), " has ", name.size());
  }
  static std::mutex mutex;
  static auto* const names = new std::set<std::string>;  // Threads may use them during exit.
  const std::scoped_lock lock(mutex);
  return &*names->insert(name).first;
}

StreamId current_stream() { return thread_stream; }

StreamId set_current_stream(StreamId stream) { return std::exchange(thread_stream, stream); }

}  // namespace stretto::detail
