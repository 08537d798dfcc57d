// Reads PyTorch's flight-recorder dump. Gloo's dump differs from NCCL's in two ways. Its entries
// keep the state "scheduled", and only their "retired" flag shows that they have ended. And it
// lists only the group that was made last, under an empty name and by ranks within the group.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "trace/pytorch.h"

namespace stretto::detail::trace {
namespace {

std::uint64_t elements_of(Json shapes) {
  std::uint64_t total = 0;
  for (const Json shape : shapes.items()) {
    __uint128_t count = 1;
    for (const Json extent : shape.items()) {
      count = std::min<__uint128_t>(
          count * static_cast<std::uint64_t>(extent.integer().value_or(0)), kMaxElements);
    }
    total += static_cast<std::uint64_t>(count);
  }
  return total;
}

class FlightRecorderReader final : public PyTorchReader {
 public:
  explicit FlightRecorderReader(TraceBuilder& builder) : builder_(builder) {}

  void item(Json item) override {
    const std::string_view title = item["profiling_name"].text();
    const std::string_view operation = title.substr(title.find(':') + 1);
    const std::string group(item["process_group"][0].text());
    const bool transfer = item["is_p2p"].integer() == 1;
    const auto number = static_cast<std::uint64_t>(
        item[transfer ? "p2p_seq_id" : "collective_seq_id"].integer().value_or(0));
    const bool done =
        item["state"].text() == "completed" ||
        (item["retired"].integer() == 1 && !title.substr(0, title.find(':')).ends_with("ccl"));
    if (items_read_++ == 0) rank_.wrapped = item["record_id"].integer().value_or(0) > 0;
    // The parts of a coalesced call come first, and only the entry that closes it has a state.
    if (operation == "coalesced") {
      for (std::size_t i = groups_.size(); i > 0; --i) {
        Entry& part = rank_.calls[i - 1];
        if (groups_[i - 1] != group || part.number != number) break;
        part.state = done ? State::kDone : State::kStarted;
      }
    }
    const Json dtypes = item[item["input_dtypes"][0] ? "input_dtypes" : "output_dtypes"];
    auto entry = entry_named(operation, dtypes[0].text(), elements_of(item["input_sizes"]),
                             elements_of(item["output_sizes"]));
    if (!entry && operation != "coalesced") ++unknown_;
    if (!entry) return;
    const auto time = [&](const char* key) {
      return std::clamp<Time>(item[key].integer().value_or(0), 0, kMaxTime);
    };
    entry->number = number;
    entry->state = done ? State::kDone : State::kStarted;
    entry->issued = to_time(time("time_created_ns"));
    entry->started = std::max(entry->issued, time("time_discovered_started_ns"));
    if (const auto milliseconds = item["duration_ms"].number(); milliseconds && done) {
      entry->finished =
          to_time(entry->started + static_cast<__int128_t>(std::max(*milliseconds, 0.0) * 1e6));
    }
    if (entry->op() == Op::kAllToAll) entry->flags |= Entry::kNoSplits;
    // The peer is the last number in a name such as "send 1->2" or "recv 3<-0".
    if (const auto arrow = operation.find_last_of(">-");
        transfer && arrow != std::string_view::npos) {
      std::from_chars(operation.data() + arrow + 1, operation.data() + operation.size(),
                      entry->signature.root);
      entry->flags &= ~Entry::kNoRoot;
    }
    descriptions_[group] = item["process_group"][1].text();
    on_gloo_ |= title.starts_with("gloo:");
    groups_.push_back(group);
    rank_.calls.push_back(*entry);
  }

  RankTrace finish(Json top, const std::string& file) override {
    const std::string_view version = top["version"].text();
    if (!version.empty() && !version.starts_with("2.")) {
      reject("this flight-recorder dump has the unknown version ", quote(clean_text(version)),
             "; 2.x can be read");
    }
    rank_.rank = rank_in_name(file);
    if (rank_.rank < 0) {
      builder_.trace().notes.push_back(
          cat(file, " has no rank in its name, so it is taken for rank 0."));
      rank_.rank = 0;
    }
    std::vector<std::string>& notes = builder_.trace().notes;
    if (unknown_ > 0)
      notes.push_back(cat(file, ": entries of unknown operations are left out: ", unknown_, "."));
    constexpr const char* kGlooLacks =
        "Gloo's dumps hold no send or receive, so a hang in those does not show.";
    if (on_gloo_ && std::ranges::count(notes, kGlooLacks) == 0) notes.emplace_back(kGlooLacks);
    std::map<std::string, std::uint32_t> channels;
    for (const auto& [name, description] : descriptions_) {
      const std::vector<int> ranks =
          name.empty() ? std::vector<int>() : ranks_in(top["pg_config"][name]["ranks"]);
      const std::uint32_t channel = channel_for(builder_, name, description, ranks);
      channels[name] = channel;
      if (description != "default_pg") continue;
      builder_.mark_as_world(channel);
      builder_.add_known_members(channel, ranks_in(top["pg_config"][""]["ranks"]));
    }
    for (std::size_t i = 0; i < groups_.size(); ++i) rank_.calls[i].channel = channels[groups_[i]];
    number_in_order(rank_);
    return std::move(rank_);
  }

 private:
  TraceBuilder& builder_;
  RankTrace rank_;
  std::size_t items_read_ = 0;
  std::vector<std::string> groups_;  // The name of each call's group.
  std::map<std::string, std::string> descriptions_;
  std::size_t unknown_ = 0;
  bool on_gloo_ = false;
};

}  // namespace

std::unique_ptr<PyTorchReader> flight_recorder_reader(TraceBuilder& builder) {
  return std::make_unique<FlightRecorderReader>(builder);
}

}  // namespace stretto::detail::trace
