#pragma once

#include <map>
#include <string>
#include <vector>

#include "trace/builder.h"
#include "trace/log_lines.h"

namespace stretto::detail::trace {

// Turns the watchdog's messages in a job's logs into a trace of the calls that have timed out. One
// file may hold many ranks, and one rank may be in many files.
class LoggedJob {
 public:
  // Returns false if the file has nothing to do with a job's ranks.
  bool add(const Source& source);
  bool has_timeouts() const;
  // The ranks that have logged a message of the watchdog.
  std::vector<RankTrace> finish(TraceBuilder& builder);

 private:
  void assign_ranks(TraceBuilder& builder);
  void keep_last_hang(TraceBuilder& builder);
  void link_timeouts_to_groups();
  std::vector<std::uint32_t> find_channels(TraceBuilder& builder) const;

  LogContents log_;
};

}  // namespace stretto::detail::trace
