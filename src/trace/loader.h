#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stretto/export.h"
#include "trace/builder.h"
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

  bool totals_only_;
  std::map<Format, TraceBuilder> builders_;
  std::map<Format, std::map<int, Totals>> totals_;
  std::vector<std::string> refusals_;
  std::optional<Trace> trace_;
};

}  // namespace stretto::detail::trace
