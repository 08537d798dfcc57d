// Reads torch.profiler's trace. Each call is a `record_param_comms` operator, which has the
// parameters. The times come from the call's kernel on a GPU, and from a span such as
// "stretto:all_reduce" on the CPU.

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
#include "trace/pytorch.h"

namespace stretto::detail::trace {
namespace {

class KinetoReader final : public PyTorchReader {
 public:
  explicit KinetoReader(TraceBuilder& builder) : builder_(builder) {}

  bool keeps(std::string_view key, std::string_view text) override {
    if (key == "ph") return text == "X";
    if (key == "cat") {
      is_kernel_ = text == "kernel" || text == "Kernel";
      return is_kernel_ || text == "cpu_op" || text == "user_annotation" || text == "Operator";
    }
    // PyTorch writes the category before the name, so most operators can be dropped by their name.
    // An event in another order is kept like a kernel, which only takes longer.
    const bool is_kernel = std::exchange(is_kernel_, true);
    return key != "name" || is_kernel || text == "record_param_comms" ||
           text.starts_with("stretto:") || text.starts_with("gloo:");
  }

  void item(Json event) override {
    is_kernel_ = true;
    const Json args = event["args"];
    const std::string_view name = event["name"].text();
    const double micros = event["ts"].number().value_or(0);
    const Interval time = {nanoseconds(micros),
                           nanoseconds(micros + std::max(event["dur"].number().value_or(0), 0.0))};
    const std::int64_t external_id = args["External id"].integer().value_or(-1);
    const std::string_view category = event["cat"].text();
    if (category == "kernel" || category == "Kernel") {
      const bool communicates =
          args["Collective name"] || name.starts_with("nccl") || name.starts_with("rccl");
      if (communicates) {
        kernels_[external_id] = time;
      } else {
        rank_.kernels.push_back(time);
      }
    } else if (name.starts_with("stretto:") || name.starts_with("gloo:")) {
      spans_.push_back(time);
    } else if (name == "record_param_comms") {
      read_call(args, time, external_id);
    }
  }

  RankTrace finish(Json top, const std::string& file) override {
    if (calls_.empty()) {
      reject(
          "this Kineto trace has no collective parameters: Gloo records none, nor does NCCL in old "
          "releases of PyTorch. Profile on Stretto, or set STRETTO_TRACE");
    }
    const Json info = top["distributedInfo"];
    rank_.rank = static_cast<int>(std::clamp<std::int64_t>(
        info["rank"].integer().value_or(std::max(rank_in_name(file), 0)), -1, kMaxTracedRanks));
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
    const __int128_t base = top["baseTimeNanoseconds"].integer().value_or(0);
    const auto shift = [&](Time& time) {
      if (time != 0) time = to_time(base + time);
    };
    for (Entry& entry : rank_.calls) {
      for (Time* time : {&entry.issued, &entry.started, &entry.finished, &entry.waited})
        shift(*time);
    }
    for (Interval& kernel : rank_.kernels) {
      shift(kernel.begin);
      shift(kernel.end);
    }
    number_in_order(rank_);
    return std::move(rank_);
  }

 private:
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

  void read_call(Json args, Interval time, std::int64_t external_id) {
    const std::string_view operation = args["Collective name"].text();
    RawCall raw = {
        entry_named(operation, args["dtype"].text(), args["In msg nelems"].integer().value_or(0),
                    args["Out msg nelems"].integer().value_or(0)),
        std::string(args["Process Group Name"].text()),
        static_cast<std::uint64_t>(args["Seq"].integer().value_or(0)), time, external_id};
    if (!raw.entry) {
      if (operation == "wait") calls_.push_back(std::move(raw));
      return;
    }
    Entry& entry = *raw.entry;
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
    auto root = args["Rank"].integer();
    if (const auto peer = args[entry.op() == Op::kSend ? "Dst Rank" : "Src Rank"].integer();
        peer && !root) {
      root = std::ranges::find(group.ranks, *peer) - group.ranks.begin();
    }
    if (root && entry.has(Entry::kNoRoot)) {
      entry.signature.root = static_cast<int>(*root);
      entry.flags &= ~Entry::kNoRoot;
    }
    if (args["Is asynchronized op"].integer() == 0) entry.flags |= Entry::kBlocking;
    set_splits(entry, args["In split size"], args["Out split size"], rank_, builder_);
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
  bool is_kernel_ = true;
  std::map<std::string, Group> groups_;
  std::vector<RawCall> calls_;
  // The communication kernels, by the "External id" that they share with their call.
  std::map<std::int64_t, Interval> kernels_;
  std::vector<Interval> spans_;
};

}  // namespace

std::unique_ptr<PyTorchReader> kineto_reader(TraceBuilder& builder) {
  return std::make_unique<KinetoReader>(builder);
}

}  // namespace stretto::detail::trace
