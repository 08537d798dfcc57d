#pragma once

// Turns a trace into a program for each rank that is sure to finish.

#include "trace/trace.h"

namespace stretto::detail::trace {

// One rank's part in a call that all its ranks will make.
struct ReplayOp {
  Entry entry;
  // Elements, by place in the group.
  std::vector<std::uint64_t> send_counts = {};
  std::vector<std::uint64_t> recv_counts = {};
  std::vector<std::uint64_t> shape = {};
  std::size_t match_id = 0;  // The same on all its ranks.
};

struct ReplayStep {
  enum class Kind : std::uint8_t { kIssue, kWait, kBlockingCall };

  Kind kind;
  std::size_t replay_op;
  double seconds;  // When it was taken, from the start of its leg.
};

// Ranks may stop between legs, to check results and fill buffers, without holding each other up.
struct RankProgram {
  std::vector<ReplayOp> ops = {};
  std::vector<std::vector<ReplayStep>> sections = {};
};

struct Replay {
  std::vector<RankProgram> ranks = {};
  std::vector<std::string> notes = {};
  double peak_bytes = 0;  // Of all ranks' buffers.
};

// Throws kInvalidArgument, saying what is missing or wrong, if there can be none.
STRETTO_API Replay plan_replay(const Trace& trace);

// Fills in the legs of a replay that has its errands.
void divide_into_sections(const Trace& trace, Replay& replay);

}  // namespace stretto::detail::trace
