#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "stretto/export.h"

namespace stretto {

/// After kInvalidArgument nothing was sent and the group is still usable. After any other kind
/// the group refuses further calls, except that an expired Work::wait_for leaves it running.
enum class ErrorKind : std::uint8_t {
  kInvalidArgument,
  kMismatch,  ///< Ranks disagree about a call.
  kRankLost,  ///< A rank that the call needs has died or left.
  kDeadlock,  ///< Blocking calls wait for each other in a ring.
  kTimeout,
  kAborted,  ///< A rank aborted the group, was interrupted, or closed it with work in flight.
  kSystem,   ///< Out of memory or descriptors, or another refusal by the system.
};

class STRETTO_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace stretto
