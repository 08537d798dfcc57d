#pragma once

// The formats that PyTorch writes. Each reader collects one file, and then gives its rank's calls.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trace/builder.h"
#include "trace/json.h"

namespace stretto::detail::trace {

class PyTorchReader {
 public:
  virtual ~PyTorchReader() = default;
  virtual bool keeps(std::string_view /*key*/, std::string_view /*text*/) { return true; }
  virtual void item(Json item) = 0;
  // `top` holds the file's other top-level members. Throws kInvalidArgument if nothing can be used.
  virtual RankTrace finish(Json top, const std::string& file) = 0;
};

std::unique_ptr<PyTorchReader> kineto_reader(TraceBuilder& builder);
std::unique_ptr<PyTorchReader> execution_trace_reader(TraceBuilder& builder);
std::unique_ptr<PyTorchReader> flight_recorder_reader(TraceBuilder& builder);

// Makes an entry from any of PyTorch's names for the operation and the dtype. The result is empty
// for "wait", "init" and other names that are no communication.
std::optional<Entry> entry_named(std::string_view operation, std::string_view dtype,
                                 std::uint64_t in, std::uint64_t out);

// Returns the channel of a process group. PyTorch's name for a group is a number, so the
// description is shown instead where there is one.
std::uint32_t channel_for(TraceBuilder& builder, const std::string& name,
                          const std::string& description, const std::vector<int>& ranks);

// Reads counts from a JSON array, or from a string that holds one. The result is empty if PyTorch
// has shortened the array, or if it holds anything but counts.
std::optional<std::vector<std::uint64_t>> counts_in(Json list);
std::vector<int> ranks_in(Json list);
// Returns `size` ranks from `first`, `stride` apart, or none if those numbers make no sense.
std::vector<int> spaced_ranks(std::int64_t first, std::int64_t stride, std::int64_t size);

// Stores a call's splits. PyTorch may give them in rows, so they are scaled to elements.
void set_splits(Entry& entry, Json in, Json out, RankTrace& rank, TraceBuilder& builder);

// The last number in a file's name, or -1.
int rank_in_name(const std::string& file);

// Gives each call that has no number the next on its channel.
void number_in_order(RankTrace& rank);

}  // namespace stretto::detail::trace
