#include "trace/kineto_spans.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "trace/pytorch_calls.h"
#include "trace/pytorch_fields.h"

namespace stretto::detail::trace {

void CallsFromSpans::add_span(std::string_view name, Interval time, Json args) {
  const Json shapes = args["Input Dims"];
  const std::uint64_t count = elements_of_shapes(shapes);
  Entry entry =
      entry_named(name.substr(name.find(':') + 1), args["Input type"][0].text(), count, count)
          .value_or(unknown_entry(false));
  if (!shapes[0] && entry.op() != Op::kBarrier) entry.flags |= Entry::kNoCount;
  if (entry.op() == Op::kAllToAll) entry.flags |= Entry::kNoSplits;
  entry.issued = time.begin;
  // Gloo's span lasts as long as the call, and NCCL's only while the call is issued.
  if (name.starts_with("gloo:")) {
    on_gloo_ = true;
    entry.started = time.begin;
    entry.finished = time.end;
  }
  spans_.push_back({time, entry});
}

// The operators on single tensors, such as "c10d::_allgather_base_", take the output first.
void CallsFromSpans::add_operator(std::string_view name, Interval time, Json args) {
  const Json output = args["Input Dims"][0];
  if (name.ends_with("_base_") && output[0]) outputs_.emplace_back(time, elements_of_shape(output));
}

void CallsFromSpans::add_launch(Interval time, Json args) {
  if (const auto correlation = args["correlation"].integer()) launches_[*correlation] = time.begin;
}

// A kernel is named like "ncclKernel_AllReduce_RING_LL_Sum_float". The kernel "SendRecv" runs
// all-to-alls too, and in some releases every operation.
void CallsFromSpans::add_kernel(std::string_view name, Interval time, Json args) {
  std::optional<Entry> entry = entry_with_parameters(args);
  if (!entry && name.find("SendRecv") == std::string_view::npos)
    entry = entry_named(name.substr(0, name.find('(')), "", 0, 0);
  if (entry && !args["Collective name"]) entry->flags |= Entry::kNoCount;
  TimedCall kernel = {time, entry.value_or(unknown_entry(false)),
                      args["correlation"].integer().value_or(-1)};
  kernel.entry.issued = time.begin;
  kernel.entry.started = time.begin;
  kernel.entry.finished = time.end;
  kernels_.push_back(kernel);
}

CallsFromSpans::TimedCall* CallsFromSpans::span_around(Time time) {
  const auto after = std::ranges::upper_bound(
      spans_, time, {}, [](const TimedCall& span) { return span.time.begin; });
  return after != spans_.begin() && time <= std::prev(after)->time.end ? &*std::prev(after)
                                                                       : nullptr;
}

// Returns the number of kernels that belong to no span.
std::size_t CallsFromSpans::attach_kernels() {
  // A trace that has been thinned out may lack the launches.
  const bool match_in_order = launches_.empty() && kernels_.size() == spans_.size();
  std::size_t strays = 0;
  for (std::size_t i = 0; i < kernels_.size(); ++i) {
    const auto launch = launches_.find(kernels_[i].correlation);
    TimedCall* span = launch != launches_.end() ? span_around(launch->second) : nullptr;
    if (match_in_order) span = &spans_[i];
    if (span == nullptr) {
      ++strays;
      continue;
    }
    if (span->entry.started == 0) span->entry.started = kernels_[i].time.begin;
    span->entry.finished = std::max(span->entry.finished, kernels_[i].time.end);
  }
  return strays;
}

void CallsFromSpans::finish(RankTrace& rank, TraceBuilder& builder) {
  if (spans_.empty() && kernels_.empty()) return;
  for (auto* calls : {&spans_, &kernels_})
    std::ranges::stable_sort(*calls, {}, [](const TimedCall& call) { return call.time.begin; });
  for (const auto& [time, count] : outputs_) {
    const auto inner = std::ranges::lower_bound(
        spans_, time.begin, {}, [](const TimedCall& span) { return span.time.begin; });
    if (!on_gloo_ && inner != spans_.end() && inner->time.begin <= time.end)
      inner->entry.out = count;
  }
  if (spans_.empty()) {
    spans_ = std::move(kernels_);
  } else if (attach_kernels() > 0) {
    builder.note(
        "Some of NCCL's kernels were launched outside any recorded call, and are left out.");
  }
  const std::uint32_t channel = builder.channel("", "unknown", {});
  builder.mark_as_world(channel);
  builder.trace().knows_groups = false;
  builder.note(
      "This Kineto trace has no collective parameters, so its calls are read from spans and "
      "kernels. "
      "Their groups, roots, peers and splits are unknown, and so are some outputs' sizes.");
  for (TimedCall& span : spans_) {
    span.entry.channel = channel;
    rank.calls.push_back(span.entry);
    if (span.entry.has(Entry::kNoCount))
      builder.note(
          "Some calls have no size, and count as 0 bytes. Profile with record_shapes=True.");
    if (span.entry.started == 0)
      builder.note("Some calls have no kernel, so their time is unknown.");
  }
  rank.tells_waits = rank.on_gpu;
}

}  // namespace stretto::detail::trace
