#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "status/peer_process.h"
#include "status/process_report.h"

namespace stretto::detail {

// The processes of a world, which is a group that was not made from another, by global rank.
struct Job {
  int own_rank = 0;
  std::map<int, PeerProcess> processes = {};
  std::map<int, std::string> hosts = {};
};

struct RankReport {
  static auto fields(auto& self) {
    return std::tie(self.host, self.exit_state, self.is_stopped, self.exception, self.report);
  }

  std::string host = {};
  ExitState exit_state = ExitState::kRunning;
  bool is_stopped = false;  // It is known only on the host of the process that was asked.
  std::string exception = {};
  std::optional<ProcessReport> report = {};  // There is none if the rank has not answered.
};

// The answer to Topic::kJob, by global rank.
using JobReport = std::map<int, RankReport>;

// Asks every other rank for its report, and waits up to two seconds for the answers.
JobReport survey_job(const Job& job, const ProcessReport& own);

}  // namespace stretto::detail
