#include "trace/pytorch.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/text.h"

namespace stretto::detail::trace {
namespace {

std::string letters_and_digits(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

std::optional<DType> dtype_named(std::string_view given) {
  using enum DType;
  static const auto* const names = [] {
    auto* all = new std::map<std::string, DType>{{"float", kFloat32},
                                                 {"double", kFloat64},
                                                 {"half", kFloat16},
                                                 {"long", kInt64},
                                                 {"longint", kInt64},
                                                 {"int", kInt32},
                                                 {"short", kInt16},
                                                 {"shortint", kInt16},
                                                 {"char", kInt8},
                                                 {"signedchar", kInt8},
                                                 {"byte", kUInt8},
                                                 {"unsignedchar", kUInt8},
                                                 {"complexhalf", kComplex32},
                                                 {"complexfloat", kComplex64},
                                                 {"complexdouble", kComplex128}};
    for (std::size_t i = 0; i < kDTypes.size(); ++i)
      all->emplace(letters_and_digits(kDTypes[i].name), static_cast<DType>(i));
    return all;
  }();
  const std::string name = letters_and_digits(given.starts_with("c10::") ? given.substr(5) : given);
  const auto found = names->find(name);
  return found != names->end() ? std::optional(found->second) : std::nullopt;
}

}  // namespace

std::optional<Entry> entry_named(std::string_view operation, std::string_view dtype,
                                 std::uint64_t in, std::uint64_t out) {
  using enum Op;
  const std::string name = letters_and_digits(operation);
  // Some names contain others, so the order matters.
  for (const Op op : {kBarrier, kReduceScatter, kAllReduce, kAllGather, kAllToAll, kBroadcast,
                      kReduce, kGather, kScatter, kSend, kRecv}) {
    if (name.find(letters_and_digits(name_of(op))) == std::string::npos) continue;
    if (op == kBarrier) return Entry();
    if (std::max(in, out) > kMaxElements) return std::nullopt;
    const auto type = dtype_named(dtype);
    const int flags = (type ? 0 : Entry::kNoDType) | (reduces(op) ? Entry::kNoReduction : 0) |
                      (has_root(op) || is_transfer(op) ? Entry::kNoRoot : 0);
    return Entry{.signature = {op, type.value_or(DType::kUInt8)},
                 .in = op == kRecv ? 0 : in,
                 .out = op == kSend ? 0 : out,
                 .flags = static_cast<std::uint8_t>(flags)};
  }
  return std::nullopt;
}

std::optional<std::vector<std::uint64_t>> counts_in(Json list) {
  JsonValue parsed;
  if (list.is_text()) {
    parsed = parse_json(list.text());
    list = parsed;
  }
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

void set_splits(Entry& entry, Json in, Json out, RankTrace& rank, TraceBuilder& builder) {
  const auto scaled = [&](Json given, std::uint64_t total) {
    auto splits = counts_in(given);
    if (!splits) {
      if (entry.op() == Op::kAllToAll) entry.flags |= Entry::kNoSplits;
      return std::vector<std::uint64_t>();
    }
    const std::uint64_t rows = std::reduce(splits->begin(), splits->end());
    for (std::uint64_t& split : *splits) split *= rows > 0 ? total / rows : 1;
    return *splits;
  };
  entry.details = builder.intern_details(rank, {scaled(in, entry.in), scaled(out, entry.out)});
}

int rank_in_name(const std::string& file) {
  constexpr const char* kDigits = "0123456789";
  const std::string name = file.substr(file.find_last_of('/') + 1);
  // Where a search finds nothing, npos + 1 is 0.
  const std::size_t end = name.find_last_of(kDigits) + 1;
  int rank = -1;
  if (end > 0)
    std::from_chars(&name[name.find_last_not_of(kDigits, end - 1) + 1], &name[end], rank);
  return rank < kMaxTracedRanks ? rank : -1;
}

void number_in_order(RankTrace& rank) {
  std::map<std::pair<std::uint32_t, bool>, const Entry*> latest;
  for (Entry& entry : rank.calls) {
    const Entry* before = std::exchange(latest[{entry.channel, is_transfer(entry.op())}], &entry);
    if (entry.number == 0) entry.number = before != nullptr ? before->number + 1 : 1;
    if (before != nullptr && before->number == entry.number) entry.part = before->part + 1;
  }
}

// Disjoint groups that were made together may share a name, so the key has the first rank too.
std::uint32_t channel_for(TraceBuilder& builder, const std::string& name,
                          const std::string& description, const std::vector<int>& ranks) {
  const bool described = !description.empty() && description != "undefined";
  return builder.channel(cat(name, "/", ranks.empty() ? 0 : ranks[0]),
                         described ? description : name, ranks);
}

}  // namespace stretto::detail::trace
