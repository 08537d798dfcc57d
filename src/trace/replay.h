#pragma once

// Turns a trace into a program for each rank that is sure to finish.

#include "trace/trace.h"

namespace stretto::detail::trace {

// One rank's part in a call that all its ranks will make.
struct Errand {
  Entry entry;
  // Elements, by place in the group.
  std::vector<std::uint64_t> given = {};
  std::vector<std::uint64_t> taken = {};
  std::vector<std::uint64_t> shape = {};
  std::size_t meeting = 0;  // The same on all its ranks.
};

struct Step {
  enum class Kind : std::uint8_t { kIssue, kWait, kBlockingCall };

  Kind kind;
  std::size_t errand;
  double seconds;  // When it was taken, from the start of its leg.
};

// Ranks may stop between legs, to check results and fill buffers, without holding each other up.
struct Itinerary {
  std::vector<Errand> errands = {};
  std::vector<std::vector<Step>> legs = {};
};

struct Replay {
  std::vector<Itinerary> ranks = {};
  std::vector<std::string> notes = {};
  double peak_bytes = 0;  // Of all ranks' buffers.
};

// Throws kInvalidArgument, saying what is missing or wrong, if there can be none.
STRETTO_API Replay plan_replay(const Trace& trace);

// Fills in the legs of a replay that has its errands.
void arrange_legs(const Trace& trace, Replay& replay);

}  // namespace stretto::detail::trace
