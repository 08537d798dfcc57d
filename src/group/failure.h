#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "stretto/error.h"
#include "stretto/export.h"

namespace stretto::detail {

// Why a group has failed. Every rank that hears of a failure gets the same fields.
struct STRETTO_API Failure {
  ErrorKind kind = ErrorKind::kAborted;
  std::vector<int> ranks = {};  // The group ranks at fault.
  std::string call = {};        // `group "dp", call 412`, or empty if no call was involved.
  std::string text = {};        // The whole message.
  // The ranks at fault are lost to all groups, and have not just left this one.
  bool is_death = false;
  // The same ranks as in `ranks`. The GroupState fills them in, and they are not encoded.
  std::vector<int> global_ranks = {};

  // The failure of one call, whose message is "<call>: <reason>".
  static Failure of_call(ErrorKind kind, std::vector<int> ranks, const std::string& call,
                         std::string_view reason);

  Error error() const { return {kind, text, global_ranks}; }

  // For shared memory, the network and the store. Cutting the end off shortens only `text`.
  std::string encode() const;
  static Failure decode(std::string_view encoded);
};

}  // namespace stretto::detail
