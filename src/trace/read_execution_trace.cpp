// Reads PyTorch's execution trace, schemas 1.0 and 1.1. Its nodes have no times, so their ids,
// which ascend, serve as times.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "trace/numbering.h"
#include "trace/parse_json.h"
#include "trace/pytorch_calls.h"
#include "trace/pytorch_fields.h"
#include "trace/pytorch_reader.h"

namespace stretto::detail::trace {
namespace {

constexpr std::string_view kGroupsNode = "## process_group:init ##";

// Counts the elements of a tensor, or of nested lists of tensors. A tensor is the array [id,
// storage, offset, elements, item size, device].
std::uint64_t elements_in(Json value) {
  const Json elements = value[3];
  const Json device = value[5];
  if (device.is_text())
    return std::min<std::uint64_t>(elements.integer().value_or(0), kMaxElements);
  std::uint64_t total = 0;
  for (const Json item : value.items()) total += elements_in(item);
  return total;
}

// "GenericList[Tensor(float)]" gives "float".
std::string_view dtype_in(std::string_view type) {
  type.remove_prefix(std::min(type.find('(') + 1, type.size()));
  return type.substr(0, type.find(')'));
}

// The inputs of a record_param_comms node, after its tensors if it has any. Older releases of
// PyTorch end with the splits.
enum CommsInput : std::uint8_t {
  kSequenceInput,
  kGroupInput,
  kRankInput,
  kOperationInput,
  kInSplitsInput,
  kOutSplitsInput,
  kFirstRankInput,
  kRankStrideInput,
  kGroupSizeInput,
  kIsAsyncInput,
};

class ExecutionTraceReader final : public PyTorchReader {
 public:
  explicit ExecutionTraceReader(TraceBuilder& builder) : builder_(builder) {}

  bool keeps(std::string_view key, std::string_view text) override {
    return key != "name" || text == "record_param_comms" || text == kGroupsNode;
  }

  bool recognises(Json top) const override { return top["schema"].is_text(); }

  void item(Json node) override {
    // Older schemas have "inputs" and "input_types"; newer ones nest "values" and "types" in
    // "inputs".
    const bool flat = node["inputs"].is_array();
    const auto values_of = [&](const char* name) {
      return flat ? node[name] : node[name]["values"];
    };
    const Json values = values_of("inputs");
    if (node["name"].text() == kGroupsNode) {
      read_groups(values[0].text());
      return;
    }
    const bool has_tensors = !values[kOperationInput].is_text();
    const auto input = [&](std::size_t index) { return values[has_tensors ? index + 1 : index]; };
    const auto types = [&](const char* name, const char* flat_name) {
      return dtype_in((flat ? node[flat_name] : node[name]["types"])[0].text());
    };
    const std::string_view operation = input(kOperationInput).text();
    const std::uint64_t in = has_tensors ? elements_in(values[0]) : 0;
    const Json sequence = input(kSequenceInput);
    const Json group = input(kGroupInput);
    const std::string_view dtype =
        in > 0 ? types("inputs", "input_types") : types("outputs", "output_types");
    const Splits in_splits = counts_in(input(kInSplitsInput));
    const Splits out_splits = counts_in(input(kOutSplitsInput));
    RawCall raw = {.entry = entry_named(operation, dtype, in, elements_in(values_of("outputs")[0])),
                   .id = to_time(node["id"].integer().value_or(0)),
                   .number = static_cast<std::uint64_t>(
                       (sequence.is_array() ? sequence[0] : sequence).integer().value_or(0)),
                   .transfer = sequence[1].integer() == 1,
                   .group_rank = input(kRankInput).integer().value_or(0)};
    if (group.is_array()) raw.group = group[0].text();
    if (const auto pointer = group.integer().value_or(0)) raw.group = cat("@", pointer);
    for (const Entry& transfer : transfers_in_batch(operation, dtype, in_splits, out_splits)) {
      groups_.try_emplace(raw.group);
      raw_calls_.push_back({transfer, raw.id, raw.number, raw.transfer, std::nullopt, raw.group});
    }
    if (!raw.entry) {
      if (operation == "wait") raw_calls_.push_back(std::move(raw));
      return;
    }
    if (input(kIsAsyncInput).integer() == 0) raw.entry->flags |= Entry::kBlocking;
    set_splits(*raw.entry, operation, in_splits, out_splits, rank_, builder_);
    Group& known = groups_[raw.group];
    known.name = group[1].text();
    known.min_size = std::max(known.min_size, input(kInSplitsInput).items().size());
    if (known.ranks.empty()) {
      known.ranks = spaced_ranks(input(kFirstRankInput).integer().value_or(-1),
                                 input(kRankStrideInput).integer().value_or(-1),
                                 input(kGroupSizeInput).integer().value_or(0));
    }
    raw_calls_.push_back(std::move(raw));
  }

  RankTrace finish(Json top, const std::string& file) override {
    const std::string_view schema = top["schema"].text();
    if (!schema.starts_with("1.0.") && !schema.starts_with("1.1.")) {
      reject("this execution trace has the unknown schema ", quote(clean_text(schema)),
             "; 1.0 and 1.1 can be read");
    }
    std::ranges::stable_sort(raw_calls_, {}, &RawCall::id);
    rank_.rank = -1;
    for (const RawCall& raw : raw_calls_) {
      if (raw.entry) {
        add_call(raw, *raw.entry);
      } else {
        add_wait(raw);
      }
    }
    if (rank_.calls.empty()) {
      reject(
          "this execution trace has no collective parameters: Gloo records none. Trace on Stretto, "
          "or set STRETTO_TRACE");
    }
    if (rank_.rank < 0) rank_.rank = std::max(rank_in_name(file), 0);
    number_in_order(rank_);
    return std::move(rank_);
  }

 private:
  struct Group {
    std::string name;
    std::vector<int> ranks;
    std::size_t min_size = 1;
    std::optional<std::uint32_t> channel;
  };

  struct RawCall {
    std::optional<Entry> entry;  // Empty for a wait.
    Time id;
    std::uint64_t number;
    bool transfer;
    // The root or the peer; in a call that has neither, this rank's own. A batch has none.
    std::optional<std::int64_t> group_rank;
    std::string group = {};
  };

  void read_groups(std::string_view text) {
    JsonStore store;
    const Json list = parse_json(text, store);
    for (const Json group : list.items()) {
      const std::vector<int> ranks = ranks_in(group["ranks"]);
      groups_[std::string(group["pg_name"].text())].ranks =
          ranks.empty() ? spaced_ranks(0, 1, group["group_size"].integer().value_or(0)) : ranks;
    }
  }

  // Schema 1.0.1 identifies a group only by its address, which differs between ranks. Such groups
  // are matched in the order of their first use.
  std::uint32_t channel_of(const std::string& name, Group& group) {
    if (group.channel) return *group.channel;
    const std::string key = name.starts_with('@') ? cat(unnamed_++) : name;
    const std::uint32_t channel = channel_for(builder_, key, group.name, group.ranks);
    if (group.ranks.empty()) {
      builder_.add_known_members(channel,
                                 spaced_ranks(0, 1, static_cast<std::int64_t>(group.min_size)));
    }
    group.channel = channel;
    return channel;
  }

  void add_call(const RawCall& raw, Entry entry) {
    Group& group = groups_.at(raw.group);
    entry.channel = channel_of(raw.group, group);
    entry.number = raw.number;
    entry.issued = raw.id;
    if (entry.has(Entry::kBlocking)) entry.waited = raw.id;
    const int group_rank = to_rank(raw.group_rank.value_or(-1));
    if (raw.group_rank && entry.has(Entry::kNoRoot)) {
      entry.signature.root = group_rank;
      entry.flags &= ~Entry::kNoRoot;
    } else if (rank_.rank < 0 && group_rank >= 0) {
      rank_.rank = group_rank < std::ssize(group.ranks) ? group.ranks[group_rank] : group_rank;
    }
    by_number_[{raw.group, raw.number, raw.transfer}] = rank_.calls.size();
    // This second key serves a wait that does not name its group.
    by_number_[{"", raw.number, raw.transfer}] = rank_.calls.size();
    rank_.calls.push_back(entry);
  }

  void add_wait(const RawCall& raw) {
    const auto call = by_number_.find({raw.group, raw.number, raw.transfer});
    if (call != by_number_.end() && rank_.calls[call->second].waited == 0)
      rank_.calls[call->second].waited = raw.id;
  }

  TraceBuilder& builder_;
  RankTrace rank_;
  std::map<std::string, Group> groups_;
  std::vector<RawCall> raw_calls_;
  std::map<std::tuple<std::string, std::uint64_t, bool>, std::size_t> by_number_;
  int unnamed_ = 0;
};

}  // namespace

std::unique_ptr<PyTorchReader> execution_trace_reader(TraceBuilder& builder) {
  return std::make_unique<ExecutionTraceReader>(builder);
}

}  // namespace stretto::detail::trace
