#include "trace/pytorch_fields.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "trace/parse_json.h"

namespace stretto::detail::trace {

std::optional<std::int64_t> leading_number(std::string_view text) {
  std::int64_t number = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), number);
  return result.ec == std::errc() ? std::optional(number) : std::nullopt;
}

std::uint64_t elements_of_shape(Json shape) {
  __uint128_t count = 1;
  for (const Json extent : shape.items()) {
    count = std::min<__uint128_t>(count * static_cast<std::uint64_t>(extent.integer().value_or(0)),
                                  kMaxElements);
  }
  return static_cast<std::uint64_t>(count);
}

std::uint64_t elements_of_shapes(Json shapes) {
  std::uint64_t total = 0;
  for (const Json shape : shapes.items())
    total = std::min(total + elements_of_shape(shape), kMaxElements);
  return total;
}

std::optional<std::vector<std::uint64_t>> counts_in(Json list) {
  JsonStore store;
  if (list.is_text()) list = parse_json(list.text(), store);
  std::vector<std::uint64_t> counts;
  for (const Json item : list.items()) counts.push_back(item.integer().value_or(-1));
  const auto too_large = [](std::uint64_t count) { return count > kMaxElements; };
  if (!list.is_array() || std::ranges::any_of(counts, too_large)) return std::nullopt;
  return counts;
}

std::vector<int> ranks_in(Json list) {
  std::vector<int> ranks;
  for (const std::uint64_t rank : counts_in(list).value_or(std::vector<std::uint64_t>())) {
    if (rank >= kMaxTracedRanks) return {};
    ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

std::vector<int> spaced_ranks(std::int64_t first, std::int64_t stride, std::int64_t size) {
  if (size == 1) stride = 1;
  if (first < 0 || stride < 1 || size < 1 ||
      first + __int128_t{stride} * (size - 1) >= kMaxTracedRanks)
    return {};
  std::vector<int> ranks(size);
  for (int i = 0; i < size; ++i) ranks[i] = static_cast<int>(first + i * stride);
  return ranks;
}

int rank_in_name(const std::string& file) {
  const std::size_t name_start = file.find_last_of('/') + 1;
  int after_rank = -1;
  int last = -1;
  int in_folder = -1;
  std::string word;  // The letters since the last number or folder.
  for (std::size_t at = 0; at < file.size(); ++at) {
    const auto c = static_cast<unsigned char>(file[at]);
    if (c == '/') word.clear();
    if (std::isalpha(c) != 0) word += static_cast<char>(std::tolower(c));
    if (std::isdigit(c) == 0) continue;
    const int number = to_rank(leading_number(std::string_view(file).substr(at)).value_or(-1));
    const bool is_other =
        word.ends_with("pid") || word.ends_with("localrank") || word.ends_with("noderank");
    if (number >= 0 && !is_other) {
      if (at >= name_start) {
        last = number;
        if (word.ends_with("rank")) after_rank = number;
      } else if (word.ends_with("rank")) {
        in_folder = number;
      }
    }
    word.clear();
    at = std::min(file.find_first_not_of("0123456789", at), file.size()) - 1;
  }
  if (after_rank >= 0) return after_rank;
  return last >= 0 ? last : in_folder;
}

}  // namespace stretto::detail::trace
