#pragma once

// The formats that PyTorch writes. Each reader collects one file, and then gives its rank's calls.

#include <memory>
#include <string>
#include <string_view>

#include "trace/builder.h"
#include "trace/dumped_job.h"
#include "trace/json.h"

namespace stretto::detail::trace {

class PyTorchReader {
 public:
  virtual ~PyTorchReader() = default;
  virtual bool keeps(std::string_view /*key*/, std::string_view /*text*/) { return true; }
  virtual void item(Json item) = 0;
  // Whether the file is of this format at all. `top` holds its other top-level members.
  virtual bool recognises(Json top) const = 0;
  // Throws kInvalidArgument if nothing can be used.
  virtual RankTrace finish(Json top, const std::string& file) = 0;
};

std::unique_ptr<PyTorchReader> kineto_reader(TraceBuilder& builder);
std::unique_ptr<PyTorchReader> execution_trace_reader(TraceBuilder& builder);
std::unique_ptr<PyTorchReader> flight_recorder_reader(TraceBuilder& builder, DumpedJob& job);

}  // namespace stretto::detail::trace
