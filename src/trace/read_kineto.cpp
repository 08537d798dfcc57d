// Reads torch.profiler's trace. Each call is a `record_param_comms` operator, which has the
// parameters. The times come from the call's kernel on a GPU, and from a span such as
// "stretto:all_reduce" on the CPU. CallsFromSpans takes over where there are no parameters.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "trace/kineto_spans.h"
#include "trace/numbering.h"
#include "trace/pytorch_calls.h"
#include "trace/pytorch_fields.h"
#include "trace/pytorch_reader.h"

namespace stretto::detail::trace {
namespace {

enum class Category : std::uint8_t { kOther, kKernel, kRuntime, kOperator };

Category category_named(std::string_view name) {
  if (name == "cpu_op" || name == "user_annotation" || name == "Operator")
    return Category::kOperator;
  if (name == "kernel" || name == "Kernel") return Category::kKernel;
  const bool is_runtime = name == "cuda_runtime" || name == "cuda_driver" || name == "Runtime";
  return is_runtime ? Category::kRuntime : Category::kOther;
}

bool is_span_of_call(std::string_view name) {
  return name.starts_with("stretto:") || name.starts_with("gloo:") || name.starts_with("nccl:");
}

// PyTorch's pipelines mark each action with a span such as "PP:0F3", "Forward 3" or "Backward 3".
// This returns the action, or nothing for any other span.
std::string action_in(std::string_view name) {
  if (name.starts_with("PP:")) return clean_text(name.substr(3));
  const bool is_action = name.starts_with("Forward ") || name.starts_with("Backward ");
  const auto microbatch =
      is_action ? leading_number(name.substr(name.find(' ') + 1)) : std::nullopt;
  return microbatch ? cat(name[0], *microbatch) : "";
}

class KinetoReader final : public PyTorchReader {
 public:
  explicit KinetoReader(TraceBuilder& builder) : builder_(builder) {}

  bool recognises(Json top) const override { return has_events_ || top["distributedInfo"]; }

  bool keeps(std::string_view key, std::string_view text) override {
    const bool is_kept = is_wanted(key, text);
    if (!is_kept) category_ = Category::kKernel;
    return is_kept;
  }

  void item(Json event) override {
    category_ = Category::kKernel;
    const Json args = event["args"];
    const std::string_view name = event["name"].text();
    const auto micros = event["ts"].number();
    if (!micros) return;
    const Interval time = {nanoseconds(*micros),
                           nanoseconds(*micros + std::max(event["dur"].number().value_or(0), 0.0))};
    const Category category = category_named(event["cat"].text());
    if (category == Category::kKernel) return read_kernel(name, time, args);
    if (category == Category::kRuntime) return without_parameters_.add_launch(time, args);
    rank_.process = event["pid"].integer().value_or(rank_.process);
    if (name == "record_param_comms") {
      read_call(args, time);
    } else if (is_span_of_call(name)) {
      if (!name.starts_with("nccl:")) spans_.push_back(time);
      if (calls_.empty()) without_parameters_.add_span(name, time, args);
    } else if (name.starts_with("c10d::")) {
      if (calls_.empty()) without_parameters_.add_operator(name, time, args);
    } else if (name.starts_with("aten::")) {
      operators_.push_back(time);
    } else if (name.starts_with("ProfilerStep#")) {
      rank_.steps.push_back({time, clean_text(name)});
    } else if (std::string action = action_in(name); !action.empty()) {
      rank_.actions.push_back({time, std::move(action)});
    }
  }

  RankTrace finish(Json top, const std::string& file) override {
    const bool has_parameters =
        std::ranges::any_of(calls_, [](const RawCall& raw) { return raw.entry.has_value(); });
    if (!has_parameters) without_parameters_.finish(rank_, builder_);
    const Json info = top["distributedInfo"];
    if (!has_parameters && rank_.calls.empty()) {
      // Other programs write Chrome's format too.
      const bool is_kineto = info || top["schemaVersion"];
      reject(is_kineto ? "this Kineto trace" : "this trace in Chrome's format",
             " has no collective parameters, and no span or kernel of a call");
    }
    rank_.rank = static_cast<int>(std::clamp<std::int64_t>(
        info["rank"].integer().value_or(std::max(rank_in_name(file), 0)), -1, kMaxTracedRanks));
    int& world_size = builder_.trace().world_size;
    world_size = std::max(world_size, to_rank(info["world_size"].integer().value_or(0)));
    const Json configs = info["pg_config"];
    for (const Json config : configs.items()) {
      const auto group = groups_.find(std::string(config["pg_name"].text()));
      if (group != groups_.end() && group->second.ranks.empty())
        group->second.ranks = ranks_in(config["ranks"]);
    }
    for (auto& [name, group] : groups_) {
      group.channel = channel_for(builder_, name, group.description, group.ranks);
    }
    std::ranges::stable_sort(calls_, {}, [](const RawCall& raw) { return raw.time.begin; });
    std::ranges::sort(spans_, {}, &Interval::begin);
    for (const RawCall& raw : calls_) {
      if (raw.entry) {
        add_call(raw, *raw.entry);
      } else {
        add_wait(raw);
      }
    }
    if (has_parameters) number_in_order(rank_);
    if (!rank_.on_gpu) rank_.computing = std::move(operators_);
    merge_intervals(rank_.computing);
    shift_times(top["baseTimeNanoseconds"].integer().value_or(0));
    return std::move(rank_);
  }

 private:
  bool is_wanted(std::string_view key, std::string_view text) {
    if (key == "ph") {
      has_events_ = true;
      return text == "X";
    }
    if (key == "cat") {
      category_ = category_named(text);
      return category_ != Category::kOther;
    }
    // PyTorch writes the category before the name, so most events can be dropped by their name.
    // Kernels are kept whatever their name. So is an event whose category has not been seen yet,
    // which is why kKernel is the default.
    const Category category = std::exchange(category_, Category::kKernel);
    if (key != "name" || category == Category::kKernel) return true;
    if (category == Category::kRuntime)
      return calls_.empty() && text.find("Launch") != std::string_view::npos;
    if (text.starts_with("aten::")) return builder_.keeps_details();
    return text == "record_param_comms" || is_span_of_call(text) || text.starts_with("c10d::") ||
           text.starts_with("ProfilerStep#") || !action_in(text).empty();
  }

  void shift_times(__int128_t base) {
    const auto shift = [&](Time& time) {
      if (time != 0) time = to_time(base + time);
    };
    for (Entry& entry : rank_.calls) {
      for (Time* time : {&entry.issued, &entry.started, &entry.finished, &entry.waited})
        shift(*time);
    }
    const auto shift_both = [&](Interval& interval) {
      shift(interval.begin);
      shift(interval.end);
    };
    std::ranges::for_each(rank_.computing, shift_both);
    std::ranges::for_each(rank_.steps, shift_both, &Span::time);
    std::ranges::for_each(rank_.actions, shift_both, &Span::time);
  }

  struct Group {
    std::string description;
    std::vector<int> ranks;
    std::uint32_t channel = 0;
  };

  struct RawCall {
    std::optional<Entry> entry;  // Empty for a wait.
    std::string group;
    std::uint64_t number;
    Interval time;
    std::int64_t external_id;
  };

  static Time nanoseconds(double micros) {
    return to_time(static_cast<__int128_t>(std::round(micros * 1e3)));
  }

  void read_kernel(std::string_view name, Interval time, Json args) {
    rank_.on_gpu = true;
    if (!args["Collective name"] && !name.starts_with("nccl") && !name.starts_with("rccl")) {
      rank_.computing.push_back(time);
      return;
    }
    if (const auto id = args["External id"].integer()) kernels_[*id] = time;
    if (calls_.empty()) without_parameters_.add_kernel(name, time, args);
  }

  void read_call(Json args, Interval time) {
    const std::string_view operation = args["Collective name"].text();
    RawCall raw = {entry_with_parameters(args), std::string(args["Process Group Name"].text()),
                   static_cast<std::uint64_t>(args["Seq"].integer().value_or(0)), time,
                   args["External id"].integer().value_or(-1)};
    if (operation == "wait") return calls_.push_back(std::move(raw));
    const Splits in_splits = counts_in(args["In split size"]);
    const Splits out_splits = counts_in(args["Out split size"]);
    const std::vector<Entry> batch =
        transfers_in_batch(operation, args["dtype"].text(), in_splits, out_splits);
    if (!raw.entry && batch.empty()) return;
    const auto [found, is_new] = groups_.try_emplace(raw.group);
    Group& group = found->second;
    if (is_new) {
      group = {std::string(args["Process Group Description"].text()),
               ranks_in(args["Process Group Ranks"])};
    }
    if (group.ranks.empty()) {
      group.ranks = spaced_ranks(args["Global rank start"].integer().value_or(-1),
                                 args["Global rank stride"].integer().value_or(-1),
                                 args["Group size"].integer().value_or(0));
    }
    for (const Entry& transfer : batch) calls_.emplace_back(raw).entry = transfer;
    if (!raw.entry) return;
    Entry& entry = *raw.entry;
    auto root = args["Rank"].integer();
    if (const auto peer = args[entry.op() == Op::kSend ? "Dst Rank" : "Src Rank"].integer();
        peer && !root) {
      const auto member = std::ranges::find(group.ranks, *peer);
      if (member != group.ranks.end()) root = member - group.ranks.begin();
    }
    if (root && entry.has(Entry::kNoRoot)) {
      entry.signature.root = static_cast<int>(*root);
      entry.flags &= ~Entry::kNoRoot;
    }
    if (args["Is asynchronized op"].integer() == 0) entry.flags |= Entry::kBlocking;
    set_splits(entry, operation, in_splits, out_splits, rank_, builder_);
    calls_.push_back(std::move(raw));
  }

  void add_call(const RawCall& raw, Entry entry) {
    entry.channel = groups_.at(raw.group).channel;
    entry.number = raw.number;
    entry.issued = raw.time.begin;
    const auto span = std::ranges::lower_bound(spans_, raw.time.begin, {}, &Interval::begin);
    Interval runs = span != spans_.end() && span->begin <= raw.time.end ? *span : Interval{};
    if (const auto kernel = kernels_.find(raw.external_id); kernel != kernels_.end())
      runs = kernel->second;
    entry.started = runs.begin;
    entry.finished = runs.end;
    if (entry.has(Entry::kBlocking)) entry.waited = entry.issued;
    rank_.calls.push_back(entry);
  }

  // Older traces do not say which call a wait is for, so it is taken to be for the latest call.
  void add_wait(const RawCall& raw) {
    constexpr std::size_t kMaxLookBack = 4096;
    const auto group = groups_.find(raw.group);
    for (std::size_t back = 1; back <= std::min(rank_.calls.size(), kMaxLookBack); ++back) {
      Entry& entry = rank_.calls[rank_.calls.size() - back];
      if (entry.waited != 0 && raw.number == 0) return;
      if (group != groups_.end() && group->second.channel != entry.channel) continue;
      if (raw.number != 0 && raw.number != entry.number) continue;
      if (entry.waited != 0) continue;  // A transfer and a collective may have one number.
      entry.waited = raw.time.begin;
      return;
    }
  }

  TraceBuilder& builder_;
  RankTrace rank_;
  bool has_events_ = false;
  Category category_ = Category::kKernel;  // That of the event that is being read.
  std::map<std::string, Group> groups_;
  std::vector<RawCall> calls_;
  // The communication kernels, by the "External id" that they share with their call.
  std::map<std::int64_t, Interval> kernels_;
  std::vector<Interval> spans_;
  std::vector<Interval> operators_;
  CallsFromSpans without_parameters_;
};

}  // namespace

std::unique_ptr<PyTorchReader> kineto_reader(TraceBuilder& builder) {
  return std::make_unique<KinetoReader>(builder);
}

}  // namespace stretto::detail::trace
