#pragma once

#include <chrono>
#include <memory>
#include <source_location>

#include "stretto/export.h"

namespace stretto {

namespace detail {
class Task;
}

/// The handle of a call. The call finishes even if its handle is dropped, and a blocking call
/// returns one that is already done. Any thread may use it.
class STRETTO_API Work {
 public:
  Work() = default;

  /// Whether the call has finished or failed.
  bool done() const;

  /// Blocks until done, releases Launch::owner (see async), and throws the call's error.
  void wait() const;

  /// As wait, but throws kTimeout after `limit`, and leaves the call running.
  void wait_for(std::chrono::milliseconds limit) const;

  /// The sender of a receive that is done; otherwise -1.
  int source() const;

 private:
  friend class Group;

  explicit Work(int source) : source_(source) {}

  std::shared_ptr<detail::Task> task_;
  int source_ = -1;
};

/// How a call runs. By default it blocks.
struct Launch {
  bool async = false;
  std::shared_ptr<const void> owner;
  /// The call site that errors name. It is the place where the Launch is made, which for a default
  /// argument is the call itself. A wrapper can pass its own caller's.
  std::source_location site = std::source_location::current();
};

/// Makes a call asynchronous. Its buffers must live until it is done. To that end `owner` is held
/// until Work::wait or, if nobody waits, until the first call after completion.
inline Launch async(std::shared_ptr<const void> owner = nullptr,
                    std::source_location site = std::source_location::current()) {
  return {.async = true, .owner = std::move(owner), .site = site};
}

}  // namespace stretto
