#pragma once

// Turns a trace into a program for each rank that is sure to finish.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "stretto/export.h"
#include "trace/trace.h"

namespace stretto::detail::trace {

// One rank's part in a call that all its ranks will make.
struct ReplayOp {
  Entry entry;
  // These count elements, by rank within the group.
  std::vector<std::uint64_t> send_counts = {};
  std::vector<std::uint64_t> recv_counts = {};
  std::vector<std::uint64_t> shape = {};
  std::size_t match_id = 0;  // Identifies the call; it is the same on all ranks that take part.
};

struct ReplayStep {
  enum class Kind : std::uint8_t { kIssue, kWait, kBlockingCall };

  Kind kind;
  std::size_t replay_op;
  double seconds;  // When the traced job took this step, counted from the start of its section.
};

// One rank's steps, divided into sections. Between two sections all ranks can stop, to check
// results and fill buffers, without blocking each other.
struct RankProgram {
  std::vector<ReplayOp> ops = {};
  std::vector<std::vector<ReplayStep>> sections = {};
};

struct Replay {
  std::vector<RankProgram> ranks = {};
  std::vector<std::string> notes = {};
  double peak_bytes = 0;  // The most memory that all ranks' buffers need at one time.
};

// Throws kInvalidArgument, saying what is missing or wrong, if the trace cannot be replayed.
STRETTO_API Replay plan_replay(const Trace& trace);

// Fills in the sections of a replay whose ops have been planned.
void divide_into_sections(const Trace& trace, Replay& replay);

}  // namespace stretto::detail::trace
