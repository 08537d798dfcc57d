#pragma once

// `stretto doctor` on a trace. It works in four steps. faults.h finds the calls that are mismatched
// or stuck. stuck_call_graph.h links those into a graph of who waits for whom. causes.h follows
// that graph to the suspects, which are the ranks at fault. findings.h puts the evidence into
// words.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "stretto/export.h"
#include "trace/trace.h"
#include "trace/wait_summary.h"

namespace stretto::detail::trace {

struct Finding {
  std::string kind;        // mismatch, death, cycle, absence, error or straggler.
  std::vector<int> ranks;  // The suspects.
  std::string text;
};

struct Diagnosis {
  enum class Outcome : std::uint8_t { kHealthy, kFault, kInconclusive };

  Outcome outcome = Outcome::kHealthy;
  std::string verdict;
  std::vector<int> suspects;  // Those of all findings.
  std::vector<int> waiting;   // The other ranks that have a stuck call.
  std::vector<Finding> findings;
  WaitSummary waits;
};

// Says why the job hung, died or is slow.
STRETTO_API Diagnosis diagnose(const Trace& trace);
STRETTO_API std::string diagnosis_json(const Diagnosis& diagnosis);

// Finds a rank for which every other rank waited at least a tenth of the recorded time, if there is
// one.
std::optional<Finding> find_straggler(const Trace& trace);

}  // namespace stretto::detail::trace
