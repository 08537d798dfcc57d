#pragma once

// The formats that PyTorch writes. Each reader collects one file, and then gives its rank's calls.

#include <memory>

#include "trace/builder.h"
#include "trace/json.h"

namespace stretto::detail::trace {

class PyTorchReader {
 public:
  virtual ~PyTorchReader() = default;
  virtual bool keeps(std::string_view /*key*/, std::string_view /*text*/) { return true; }
  virtual void item(Json item) = 0;
  // `top` has the file's other members. Throws kInvalidArgument if nothing can be used.
  virtual RankTrace finish(Json top, const std::string& file) = 0;
};

std::unique_ptr<PyTorchReader> kineto_reader(TraceBuilder& builder);
std::unique_ptr<PyTorchReader> execution_trace_reader(TraceBuilder& builder);
std::unique_ptr<PyTorchReader> flight_recorder_reader(TraceBuilder& builder);

// A call, from any of PyTorch's names for it and its dtype. Empty for "wait", "init" and the like.
std::optional<Entry> entry_named(std::string_view operation, std::string_view dtype,
                                 std::uint64_t in, std::uint64_t out);

// The channel of a group, from its name, which is a number, and its description.
std::uint32_t channel_for(TraceBuilder& builder, const std::string& name,
                          const std::string& description, const std::vector<int>& ranks);

// From a list, or from its text. Empty if it has been shortened, or is not one of counts.
std::optional<std::vector<std::uint64_t>> counts_in(Json list);
std::vector<int> ranks_in(Json list);
// `size` ranks from `first`, where that makes sense.
std::vector<int> spaced_ranks(std::int64_t first, std::int64_t stride, std::int64_t size);

// Splits may count rows; they are scaled to the entry's elements.
void set_splits(Entry& entry, Json in, Json out, RankTrace& rank, TraceBuilder& builder);

// The last number in a file's name, or -1.
int rank_in_name(const std::string& file);

// Gives each call that has no number the next on its channel.
void number_in_order(RankTrace& rank);

}  // namespace stretto::detail::trace
