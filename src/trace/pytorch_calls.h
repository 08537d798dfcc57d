#pragma once

// Turns PyTorch's descriptions of calls and groups into a trace's entries and channels.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trace/builder.h"
#include "trace/json.h"

namespace stretto::detail::trace {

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

// Stores a call's splits. `in` and `out` are null if PyTorch has shortened them. It may count them
// in rows, so they are scaled to elements.
using Splits = std::optional<std::vector<std::uint64_t>>;
void set_splits(Entry& entry, std::string_view operation, Splits in, Splits out, RankTrace& rank,
                TraceBuilder& builder);

// PyTorch's newer backend "nccl2" records a batch of transfers as one call, with the sizes of its
// sends and its receives. This returns those transfers, or nothing for any other operation.
std::vector<Entry> transfers_in_batch(std::string_view operation, std::string_view dtype,
                                      const Splits& sends, const Splits& receives);

}  // namespace stretto::detail::trace
