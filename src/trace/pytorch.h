#pragma once

// The formats that PyTorch writes. Each reader collects one file, and then gives its rank's calls.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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

// Makes an entry from any of PyTorch's names for the operation and the dtype. The result is empty
// for "wait", "init" and other names that are no communication.
std::optional<Entry> entry_named(std::string_view operation, std::string_view dtype,
                                 std::uint64_t in, std::uint64_t out);

// The same from the arguments of an event in a Kineto trace.
std::optional<Entry> entry_with_parameters(Json args);

// A collective, or a transfer, of which nothing else is known.
Entry unknown_entry(bool is_transfer);

// PyTorch's name for a group is a number, so the description is shown instead where there is one.
std::string title_of_group(const std::string& name, const std::string& description);
std::uint32_t channel_for(TraceBuilder& builder, const std::string& name,
                          const std::string& description, const std::vector<int>& ranks);

// The whole number that the text starts with, if any.
std::optional<std::int64_t> leading_number(std::string_view text);
// Turns a number that cannot be a rank into -1.
constexpr int to_rank(std::int64_t number) {
  return number >= 0 && number < kMaxTracedRanks ? static_cast<int>(number) : -1;
}

// A shape is an array of extents.
std::uint64_t elements_of_shape(Json shape);
std::uint64_t elements_of_shapes(Json shapes);

// Reads counts from a JSON array, or from a string that holds one. The result is empty if PyTorch
// has shortened the array, or if it holds anything but counts.
std::optional<std::vector<std::uint64_t>> counts_in(Json list);
std::vector<int> ranks_in(Json list);
// Returns `size` ranks from `first`, `stride` apart, or none if those numbers make no sense.
std::vector<int> spaced_ranks(std::int64_t first, std::int64_t stride, std::int64_t size);

// Stores a call's splits. `in` and `out` are null if PyTorch has shortened them. It may count them
// in rows, so they are scaled to elements.
using Splits = std::optional<std::vector<std::uint64_t>>;
void set_splits(Entry& entry, std::string_view operation, Splits in, Splits out, RankTrace& rank,
                TraceBuilder& builder);

// PyTorch's newer backend "nccl2" records a batch of transfers as one call, with the sizes of its
// sends and its receives. This returns those transfers, or nothing for any other operation.
std::vector<Entry> transfers_in_batch(std::string_view operation, std::string_view dtype,
                                      const Splits& sends, const Splits& receives);

// The rank in a file's name, or -1. It is the number after "rank", or else the last number that can
// be a rank, or else the number after "rank" in a folder's name.
int rank_in_name(const std::string& file);

// Gives each call that has no number the next on its channel.
void number_in_order(RankTrace& rank);

// A backend may number a group's transfers and collectives with one counter, which then differs
// among the ranks. This numbers the collectives of such groups from the start of the profile.
void number_collectives_apart(Trace& trace);

}  // namespace stretto::detail::trace
