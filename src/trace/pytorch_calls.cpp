#include "trace/pytorch_calls.h"

#include <algorithm>
#include <cctype>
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
  static const auto* const names = [] {
    auto* all = new std::vector<std::pair<Op, std::string>>;
    for (const Op op : {kBarrier, kReduceScatter, kAllReduce, kAllGather, kAllToAll, kBroadcast,
                        kReduce, kGather, kScatter, kSend, kRecv}) {
      all->emplace_back(op, letters_and_digits(name_of(op)));
    }
    return all;
  }();
  for (const auto& [op, letters] : *names) {
    if (name.find(letters) == std::string::npos) continue;
    if (op == kBarrier) return Entry();
    if (std::max(in, out) > kMaxElements) return std::nullopt;
    // The backend "nccl2" swaps the input and the output of an all-gather into a list.
    if (op == kAllGather && out > 0 && in % out == 0) std::swap(in, out);
    const auto type = dtype_named(dtype);
    const int flags = (type ? 0 : Entry::kNoDType) | (reduces(op) ? Entry::kNoReduction : 0) |
                      (has_root(op) || is_transfer(op) ? Entry::kNoRoot : 0);
    return Entry{.signature = {op, type.value_or(DType::kUInt8)},
                 .in = op == kRecv ? 0 : in,
                 .out = op == kSend ? 0 : out,
                 .flags = static_cast<std::uint16_t>(flags)};
  }
  return std::nullopt;
}

std::optional<Entry> entry_with_parameters(Json args) {
  return entry_named(args["Collective name"].text(), args["dtype"].text(),
                     args["In msg nelems"].integer().value_or(0),
                     args["Out msg nelems"].integer().value_or(0));
}

Entry unknown_entry(bool is_transfer) {
  if (!is_transfer) return {.signature = {}, .flags = Entry::kNoOp};
  return {.signature = {Op::kRecv}, .flags = Entry::kNoOp | Entry::kNoRoot};
}

void set_splits(Entry& entry, std::string_view operation, Splits in, Splits out, RankTrace& rank,
                TraceBuilder& builder) {
  // The backend "nccl2" gives the sizes of the call's tensors in place of its splits. Those tell
  // nothing for an uneven all-to-all of single tensors, or for a coalesced call.
  const Op op = entry.op();
  if (op == Op::kAllToAll && (!in || !out || operation.ends_with("_v_single"))) {
    entry.flags |= Entry::kNoSplits;
    return;
  }
  if (operation.find("coalesced") != std::string_view::npos) return;
  if (op == Op::kAllGather && in && out && in->size() > out->size()) std::swap(in, out);
  const auto scaled = [&](Splits splits, std::uint64_t total, bool is_per_peer) {
    if (!splits || !is_per_peer) return std::vector<std::uint64_t>();
    const std::uint64_t rows = std::reduce(splits->begin(), splits->end());
    for (std::uint64_t& split : *splits) split *= rows > 0 ? total / rows : 1;
    return std::move(*splits);
  };
  entry.details =
      builder.intern_details(rank, {scaled(std::move(in), entry.in, input_is_per_peer(op)),
                                    scaled(std::move(out), entry.out, output_is_per_peer(op))});
}

std::vector<Entry> transfers_in_batch(std::string_view operation, std::string_view dtype,
                                      const Splits& sends, const Splits& receives) {
  if (operation != "batch_op_issue") return {};
  if (!sends || !receives) return {unknown_entry(true)};
  std::vector<Entry> transfers;
  for (const auto& [name, counts] : {std::pair("send", *sends), std::pair("recv", *receives)}) {
    for (const std::uint64_t count : counts)
      transfers.push_back(entry_named(name, dtype, count, count).value_or(unknown_entry(true)));
  }
  return transfers;
}

std::string title_of_group(const std::string& name, const std::string& description) {
  return description.empty() || description == "undefined" ? name : description;
}

// Disjoint groups that were made together may share a name, so the key has the first rank too.
std::uint32_t channel_for(TraceBuilder& builder, const std::string& name,
                          const std::string& description, const std::vector<int>& ranks) {
  return builder.channel(cat(name, "/", ranks.empty() ? 0 : ranks[0]),
                         title_of_group(name, description), ranks);
}

}  // namespace stretto::detail::trace
