#include "status/job.h"

#include "base/wire.h"

namespace stretto::detail {

JobReport survey_job(const Job& job, const ProcessReport& own) {
  constexpr Duration kAnswerLimit = std::chrono::seconds(2);
  JobReport ranks;
  std::map<int, PeerProcess> asked;
  for (const auto& [rank, process] : job.processes) {
    ranks[rank] = {.host = job.hosts.at(rank),
                   .exit_state = process.exit_state(),
                   .is_stopped = process.on_host() && process.on_host()->stopped(),
                   .exception = process.exception()};
    if (rank != job.own_rank && !ranks[rank].is_stopped) asked[rank] = process;
  }
  ranks[job.own_rank].report = own;
  for (const auto& [rank, answer] : Survey().ask(asked, Topic::kReport, "", kAnswerLimit)) {
    ranks[rank].report = wire::decode<ProcessReport>(answer);
  }
  for (auto& [rank, each] : ranks) {
    if (each.report) each.exception = each.report->exception;
  }
  return ranks;
}

}  // namespace stretto::detail
