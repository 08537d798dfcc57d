#pragma once

// Reads the numbers, shapes and ranks in PyTorch's files, and in their names.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trace/json.h"
#include "trace/trace.h"

namespace stretto::detail::trace {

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

// The rank in a file's name, or -1. It is the number after "rank", or else the last number that can
// be a rank, or else the number after "rank" in a folder's name.
int rank_in_name(const std::string& file);

}  // namespace stretto::detail::trace
