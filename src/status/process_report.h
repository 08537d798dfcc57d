#pragma once

// What a process is doing, for the messages of its peers and for `stretto doctor --pid`.

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "base/clock.h"
#include "shm/endpoint.h"
#include "status/wait_graph.h"

namespace stretto::detail {

// A process's own answer to Topic::kReport.
struct ProcessReport {
  static auto fields(auto& self) {
    return std::tie(self.pid, self.stacks, self.waits, self.suspected_cycle, self.partings,
                    self.first_failure, self.exception);
  }

  struct Wait {
    static auto fields(auto& self) { return std::tie(self.call, self.duration); }

    BlockedCall call;
    Duration duration = {};
  };

  int pid = 0;
  std::string stacks = {};  // See LanguageHooks::describe_stacks.
  // Its own calls that stand still. The watcher's judge adds those of the other ranks.
  std::vector<Wait> waits = {};
  Cycle suspected_cycle = {};
  std::vector<std::string> partings = {};
  std::string first_failure = {};
  std::string exception = {};
};

// What peers can read of a process without its help, even after its death.
struct ProcessDescription {
  static auto fields(auto& self) { return std::tie(self.sentences, self.lines); }

  // "Rank 1 (pid 7) last called, newest first: ...", for the first line of a message.
  std::string sentences = {};
  // The site of its last call and its exception, for the lines after the first.
  std::string lines = {};
};

ProcessDescription describe_process(const Process& process, int global_rank);

// "\n  rank 1 raised ValueError: ...", or nothing if there is no exception.
std::string describe_exception(int global_rank, std::string_view exception);

// "\n  ranks 1-2 are now here, innermost frame first:" and the frames, for each distinct stack, up
// to `limit` of them. The keys are global ranks.
std::string describe_stacks(const std::map<int, std::string>& stacks, std::size_t limit);

// The ranks that have each distinct stack. The smallest set comes first.
std::vector<std::pair<std::vector<int>, std::string>> group_stacks(
    const std::map<int, std::string>& stacks);

}  // namespace stretto::detail
