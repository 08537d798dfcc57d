#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "stretto/export.h"
#include "trace/builder.h"
#include "trace/dumped_job.h"
#include "trace/logged_job.h"
#include "trace/source.h"
#include "trace/summary.h"

namespace stretto::detail::trace {

// Reads the files of one job, and tells their formats by their content.
class STRETTO_API Loader {
 public:
  // With `totals_only`, a file's calls are dropped once they have been counted.
  explicit Loader(bool totals_only) : totals_only_(totals_only) {}

  void add(const Source& source);
  // Notes a file that could not even be unpacked.
  void refuse(const std::string& file, const std::string& cause);

  // Returns the trace, with a note for each unusable file. Throws kInvalidArgument if no file is
  // usable.
  const Trace& trace();
  std::string summary();

 private:
  class FormatDetector;

  TraceBuilder& builder_for(Format format);
  void read(const Source& source);
  void read_document(const Source& source, std::string_view start);
  void add_rank(Format format, RankTrace rank);
  void add_notes(Trace& trace) const;

  bool totals_only_;
  std::map<Format, TraceBuilder> builders_;
  std::map<Format, std::map<int, Totals>> totals_;
  DumpedJob dumps_;
  LoggedJob logs_;
  std::vector<std::string> logs_read_;
  std::vector<std::string> refusals_;
  std::set<int> unreadable_ranks_;  // The ranks in the names of empty and damaged files.
  std::optional<Trace> trace_;
};

}  // namespace stretto::detail::trace
