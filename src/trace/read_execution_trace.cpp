// PyTorch's execution trace, schemas 1.0 and 1.1. Its nodes have no times, so their ids stand in.

#include "base/errors.h"
#include "trace/pytorch.h"

namespace stretto::detail::trace {
namespace {

constexpr std::string_view kGroupsNode = "## process_group:init ##";

// A tensor is [id, storage, offset, elements, item size, device]; lists of them may nest.
std::uint64_t elements_in(Json value) {
  if (value[5].is_text())
    return std::min<std::uint64_t>(value[3].integer().value_or(0), kMaxElements);
  std::uint64_t total = 0;
  for (const Json item : value.items()) total += elements_in(item);
  return total;
}

// "GenericList[Tensor(float)]" gives "float".
std::string_view dtype_in(std::string_view type) {
  type.remove_prefix(std::min(type.find('(') + 1, type.size()));
  return type.substr(0, type.find(')'));
}

class ExecutionTraceReader final : public ForeignReader {
 public:
  explicit ExecutionTraceReader(Builder& builder) : builder_(builder) {}

  bool keeps(std::string_view key, std::string_view text) override {
    return key != "name" || text == "record_param_comms" || text == kGroupsNode;
  }

  void item(Json node) override {
    const bool flat = node["inputs"].is_array();
    const auto side = [&](const char* name) { return flat ? node[name] : node[name]["values"]; };
    const Json values = side("inputs");
    if (node["name"].text() == kGroupsNode) return take_groups(values[0].text());
    // The values are [tensors,] sequence, group, rank, operation, splits, splits, and later
    // first rank, stride, size and whether it is asynchronous.
    const std::size_t at = values[3].is_text() ? 0 : 1;
    const auto types = [&](const char* name, const char* flat_name) {
      return dtype_in((flat ? node[flat_name] : node[name]["types"])[0].text());
    };
    const std::string_view operation = values[at + 3].text();
    const std::uint64_t in = at > 0 ? elements_in(values[0]) : 0;
    const Json sequence = values[at];
    const Json group = values[at + 1];
    Seen seen = {
        .entry = entry_named(
            operation, in > 0 ? types("inputs", "input_types") : types("outputs", "output_types"),
            in, elements_in(side("outputs")[0])),
        .id = to_time(node["id"].integer().value_or(0)),
        .number = static_cast<std::uint64_t>(
            (sequence.is_array() ? sequence[0] : sequence).integer().value_or(0)),
        .transfer = sequence[1].integer() == 1,
        .place = values[at + 2].integer().value_or(0)};
    if (group.is_array()) seen.group = group[0].text();
    if (const auto pointer = group.integer().value_or(0)) seen.group = cat("@", pointer);
    if (!seen.entry) {
      if (operation == "wait") seen_.push_back(std::move(seen));
      return;
    }
    if (values[at + 9].integer() == 0) seen.entry->flags |= Entry::kBlocking;
    set_splits(*seen.entry, values[at + 4], values[at + 5], rank_, builder_);
    Group& known = groups_[seen.group];
    known.name = group[1].text();
    known.least_size = std::max(known.least_size, values[at + 4].items().size());
    if (known.ranks.empty()) {
      known.ranks =
          spaced_ranks(values[at + 6].integer().value_or(-1), values[at + 7].integer().value_or(-1),
                       values[at + 8].integer().value_or(0));
    }
    seen_.push_back(std::move(seen));
  }

  RankTrace finish(Json top, const std::string& file) override {
    const std::string_view schema = top["schema"].text();
    if (!schema.starts_with("1.0.") && !schema.starts_with("1.1.")) {
      reject("this execution trace has the unknown schema ", quote(clean_text(schema)),
             "; 1.0 and 1.1 can be read");
    }
    std::ranges::stable_sort(seen_, {}, &Seen::id);
    rank_.rank = -1;
    for (const Seen& seen : seen_) seen.entry ? add_call(seen, *seen.entry) : add_wait(seen);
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
    std::size_t least_size = 1;
    std::optional<std::uint32_t> channel;
  };

  struct Seen {
    std::optional<Entry> entry;  // Empty for a wait.
    Time id;
    std::uint64_t number;
    bool transfer;
    std::int64_t place;  // The root or the peer, or else this rank's own.
    std::string group = {};
  };

  void take_groups(std::string_view text) {
    rapidjson::Document list;
    list.Parse<rapidjson::kParseIterativeFlag>(text.data(), text.size());
    for (const Json group : Json(list).items()) {
      const std::vector<int> ranks = ranks_in(group["ranks"]);
      groups_[std::string(group["pg_name"].text())].ranks =
          ranks.empty() ? spaced_ranks(0, 1, group["group_size"].integer().value_or(0)) : ranks;
    }
  }

  // Schema 1.0.1 knows a group only by its address, so those are matched in the order of first use.
  std::uint32_t channel_of(const std::string& name, Group& group) {
    if (group.channel) return *group.channel;
    const std::string key = name.starts_with('@') ? cat(unnamed_++) : name;
    const std::uint32_t channel = channel_for(builder_, key, group.name, group.ranks);
    if (group.ranks.empty()) {
      builder_.suggest(channel, spaced_ranks(0, 1, static_cast<std::int64_t>(group.least_size)));
    }
    return *(group.channel = channel);
  }

  void add_call(const Seen& seen, Entry entry) {
    Group& group = groups_.at(seen.group);
    entry.channel = channel_of(seen.group, group);
    entry.number = seen.number;
    entry.issued = seen.id;
    if (entry.has(Entry::kBlocking)) entry.waited = seen.id;
    const int place = static_cast<int>(std::clamp<std::int64_t>(seen.place, -1, kMaxTracedRanks));
    if (entry.has(Entry::kNoRoot)) {
      entry.signature.root = place;
      entry.flags &= ~Entry::kNoRoot;
    } else if (rank_.rank < 0 && place >= 0) {
      rank_.rank = place < std::ssize(group.ranks) ? group.ranks[place] : place;
    }
    by_number_[{seen.group, seen.number, seen.transfer}] = rank_.calls.size();
    by_number_[{"", seen.number, seen.transfer}] = rank_.calls.size();
    rank_.calls.push_back(entry);
  }

  void add_wait(const Seen& seen) {
    const auto call = by_number_.find({seen.group, seen.number, seen.transfer});
    if (call != by_number_.end() && rank_.calls[call->second].waited == 0)
      rank_.calls[call->second].waited = seen.id;
  }

  Builder& builder_;
  RankTrace rank_;
  std::map<std::string, Group> groups_;
  std::vector<Seen> seen_;
  std::map<std::tuple<std::string, std::uint64_t, bool>, std::size_t> by_number_;
  int unnamed_ = 0;
};

}  // namespace

std::unique_ptr<ForeignReader> execution_trace_reader(Builder& builder) {
  return std::make_unique<ExecutionTraceReader>(builder);
}

}  // namespace stretto::detail::trace
