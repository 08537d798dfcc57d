#pragma once

// Picks the messages of PyTorch's NCCL watchdog out of a job's log.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "trace/source.h"
#include "trace/trace.h"

namespace stretto::detail::trace {

// A message says that a call has timed out, or how far a group has got, or both.
struct LogMessage {
  int rank = -1;        // From a prefix such as "[rank5]:".
  int group_rank = -1;  // From "[Rank 1]".
  Time time = 0;        // Within a year that the log does not name.
  std::optional<std::string> group;
  std::string description;

  std::optional<Entry> timed_out;
  Time waited = 0;
  std::optional<std::uint64_t> failed_call;  // The number that links it to an earlier timeout.
  std::optional<Counters> counters;
  SiteText site;
};

struct LogContents {
  std::vector<LogMessage> messages;
  std::map<int, std::string> exceptions;  // Each rank's first exception.
  bool hides_repeats = false;             // Ray has printed one rank's message for several.
  int highest_rank = -1;                  // The highest rank that any line mentions.
  int stated_size = 0;  // The largest size that a line gives for a job or a communicator.
};

// Reads nothing from a binary file.
LogContents scan_log(const Source& source);

// Sorts all messages of a job, and makes the differences between their times right. A log names no
// years, so this takes a job to last less than half a year, and a year to have no 29th of February
// unless a message has that date.
void sort_by_time(std::vector<LogMessage>& messages);

}  // namespace stretto::detail::trace
