#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "stretto/export.h"

namespace stretto {

/// After kInvalidArgument nothing was sent and the group is still usable. After any other kind
/// the group refuses further calls, except that an expired Work::wait_for leaves it running.
enum class ErrorKind : std::uint8_t {
  kInvalidArgument,
  kMismatch,  ///< Ranks disagree about a call.
  kRankLost,  ///< A rank that the call needs has died or left.
  kDeadlock,  ///< Blocking calls wait for each other in a cycle.
  kTimeout,
  kAborted,  ///< A rank aborted the group, was interrupted, or closed it with work in flight.
  kSystem,   ///< Out of memory or descriptors, or another refusal by the system.
};

class STRETTO_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Error(ErrorKind kind, const std::string& message, std::vector<int> ranks)
      : std::runtime_error(message), kind_(kind), ranks_(std::move(ranks)) {}

  ErrorKind kind() const { return kind_; }
  /// The ranks at fault, as the message numbers them: by their ranks in the group that was made
  /// from a store or from MPI. It is empty for an error that has not failed the group.
  const std::vector<int>& ranks() const { return ranks_; }

 private:
  ErrorKind kind_;
  std::vector<int> ranks_;
};

}  // namespace stretto
