#pragma once

// `stretto doctor --pid`: what a running job says about itself, with no trace.

#include <string>
#include <vector>

#include "status/job.h"
#include "stretto/export.h"
#include "trace/doctor.h"

namespace stretto::detail::trace {

struct LiveDiagnosis {
  // Ranks that are at the same place.
  struct Place {
    std::vector<int> ranks;
    std::vector<int> pids;
    std::string text;
  };

  int ranks = 0;
  int hosts = 0;
  std::vector<Finding> findings = {};  // The likeliest cause comes first.
  std::vector<Place> places = {};
  std::vector<std::string> notes = {};
};

LiveDiagnosis diagnose_report(JobReport job);

// `arenas` are paths under /proc of the descriptors of a job's arenas. The first of their processes
// that answers asks all the others. Throws kSystem if none does.
STRETTO_API LiveDiagnosis diagnose_running_job(const std::vector<std::string>& arenas);

}  // namespace stretto::detail::trace
