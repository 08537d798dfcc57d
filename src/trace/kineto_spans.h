#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "trace/builder.h"
#include "trace/json.h"

namespace stretto::detail::trace {

// Finds the calls of a Kineto trace that has no collective parameters, as from Gloo or from NCCL
// before PyTorch 2.2. A span such as "nccl:all_reduce" has the operation and the input, the
// operator around it may have the output, and the kernel that was launched in it has the times.
// Nothing tells the group.
class CallsFromSpans {
 public:
  void add_span(std::string_view name, Interval time, Json args);
  void add_operator(std::string_view name, Interval time, Json args);
  void add_launch(Interval time, Json args);
  void add_kernel(std::string_view name, Interval time, Json args);

  // Gives the rank its calls, if there are any, and notes what is unknown about them.
  void finish(RankTrace& rank, TraceBuilder& builder);

 private:
  struct TimedCall {
    Interval time;
    Entry entry;
    std::int64_t correlation = -1;  // A kernel shares it with its launch.
  };

  TimedCall* span_around(Time time);
  std::size_t attach_kernels();

  std::vector<TimedCall> spans_;
  std::vector<TimedCall> kernels_;
  std::vector<std::pair<Interval, std::uint64_t>> outputs_;  // The elements of operators' outputs.
  std::map<std::int64_t, Time> launches_;
  bool on_gloo_ = false;
};

}  // namespace stretto::detail::trace
