// Reads PyTorch's flight-recorder dump. In older releases, Gloo's differs from NCCL's in two ways.
// Its entries keep the state "scheduled", and their "retired" flag is set when they end, even with
// an error. And it lists only the group that was made last, under an empty name and by ranks within
// the group.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "trace/dumped_job.h"
#include "trace/numbering.h"
#include "trace/pytorch_calls.h"
#include "trace/pytorch_fields.h"
#include "trace/pytorch_reader.h"

namespace stretto::detail::trace {
namespace {

// JSON dumps write the numbers of `pg_status` as text. Before the first call they are -1.
std::uint64_t counter_in(Json value) {
  const auto number = value.is_text() ? leading_number(value.text()) : value.integer();
  return std::max<std::int64_t>(number.value_or(0), 0);
}

std::vector<std::uint64_t> sizes_of(Json shapes) {
  std::vector<std::uint64_t> sizes;
  for (const Json shape : shapes.items()) sizes.push_back(elements_of_shape(shape));
  return sizes;
}

class FlightRecorderReader final : public PyTorchReader {
 public:
  FlightRecorderReader(TraceBuilder& builder, DumpedJob& job) : builder_(builder), job_(job) {}

  bool recognises(Json top) const override { return !rank_.calls.empty() || top["pg_config"]; }

  void item(Json item) override {
    const std::string_view title = item["profiling_name"].text();
    if (title.empty()) return;
    const std::string_view operation = title.substr(title.find(':') + 1);
    on_gloo_ |= title.starts_with("gloo:");
    if (!first_record_) first_record_ = item["record_id"].integer().value_or(0);
    last_record_ = item["record_id"].integer().value_or(0);
    ++items_read_;

    Entry entry = read_call(item, operation);
    read_progress(item, title.substr(0, title.find(':')), entry);
    lists_finished_calls_ |= entry.state == State::kDone;
    entry.channel = group_of(item);
    entry.site = job_.site_of(builder_, item["frames"]);
    Group& group = groups_[entry.channel];
    const std::uint64_t collectives = counter_in(item["collective_seq_id"]);
    entry.number = is_transfer(entry.op()) ? counter_in(item["p2p_seq_id"]) : collectives;
    if (is_transfer(entry.op())) group.collectives_before_transfer = collectives;
    group.timeout_ms = item["timeout_ms"].integer().value_or(0);
    if (operation == "coalesced" && close_coalesced_call(entry, counter_in(item["p2p_seq_id"])))
      return;
    rank_.calls.push_back(entry);
    parts_.push_back({collectives});
  }

  RankTrace finish(Json top, const std::string& file) override {
    const std::string_view version = top["version"].text();
    if (!version.empty() && !version.starts_with("2.")) {
      reject("this flight-recorder dump has the unknown version ", quote(clean_text(version)),
             "; 2.x can be read");
    }
    if (on_gloo_ && top["pg_config"][""])
      builder_.note(
          "This release's dumps of Gloo hold no send or receive, so a hang in those does not "
          "show.");
    GroupStatus status = read_groups(top);
    find_rank(file, status.channels);
    const bool lacks_records = first_record_.value_or(1) != 0 || last_record_ >= items_read_;
    rank_.only_unfinished = lacks_records && !lists_finished_calls_;
    rank_.wrapped = first_record_ > 0 && lists_finished_calls_;
    rank_.tells_waits = false;
    if (!lists_finished_calls_) finish_unclosed_parts(status);
    for (Entry& entry : rank_.calls) entry.channel = groups_[entry.channel].channel;
    // The ring may have overwritten the first parts of a coalesced call.
    if (rank_.wrapped && !parts_.empty() && parts_[0].is_closed && !rank_.calls[0].is_open())
      rank_.calls.erase(rank_.calls.begin(), rank_.calls.begin() + end_of_first_closed_);
    number_in_order(rank_);
    job_.add_status(rank_.rank, on_gloo_ ? GroupStatus() : std::move(status));
    return std::move(rank_);
  }

 private:
  // Until `finish`, an entry's channel is an index into `groups_`.
  struct Group {
    std::string name;
    std::string description;
    std::int64_t id = 0;
    std::uint64_t collectives_before_transfer = 0;
    std::int64_t timeout_ms = 0;
    bool coalesces = false;
    std::uint32_t channel = 0;
  };

  // What tells whether a call is a part of a coalesced one.
  struct Part {
    std::uint64_t collectives = 0;  // The number of collectives that its group had issued by then.
    bool is_closed = false;
  };

  std::uint32_t group_of(Json item) {
    const Json group = item["process_group"];
    const auto known = groups_by_name_.find(group[0].text());
    if (known != groups_by_name_.end()) return known->second;
    groups_.push_back({std::string(group[0].text()), std::string(group[1].text()),
                       item["pg_id"].integer().value_or(-1)});
    return groups_by_name_[groups_.back().name] = groups_.size() - 1;
  }

  Entry read_call(Json item, std::string_view operation) {
    const Json inputs = item["input_sizes"];
    const Json outputs = item["output_sizes"];
    const Json dtypes = item[item["input_dtypes"][0] ? "input_dtypes" : "output_dtypes"];
    const std::optional<Entry> known = entry_named(
        operation, dtypes[0].text(), elements_of_shapes(inputs), elements_of_shapes(outputs));
    if (!known) return unknown_entry(item["is_p2p"].integer() == 1);
    Entry entry = *known;
    // An all-to-all of single tensors has splits that the dump lacks.
    if (entry.op() == Op::kAllToAll && inputs.items().size() < 2) entry.flags |= Entry::kNoSplits;
    if (inputs.items().size() > 1 || outputs.items().size() > 1)
      set_splits(entry, operation, sizes_of(inputs), sizes_of(outputs), rank_, builder_);
    // The peer is at the end of a name such as "send 1->2", "recv 3<-0" or "recv 3<-?".
    if (const auto arrow = operation.find_last_of(">-");
        is_transfer(entry.op()) && arrow != std::string_view::npos) {
      entry.signature.root =
          to_rank(leading_number(operation.substr(arrow + 1)).value_or(kAnySource));
      entry.flags &= ~Entry::kNoRoot;
    }
    return entry;
  }

  static void read_progress(Json item, std::string_view backend, Entry& entry) {
    const auto time = [&](const char* key) {
      return std::clamp<Time>(item[key].integer().value_or(0), 0, kMaxTime);
    };
    entry.issued = to_time(time("time_created_ns"));
    // A start that was noticed only together with the end says nothing.
    const Time start = time("time_discovered_started_ns");
    entry.started = start != time("time_discovered_completed_ns") ? std::max(entry.issued, start)
                                                                  : entry.issued;
    const std::string_view state = item["state"].text();
    const bool on_stream = backend.find("ccl") != std::string_view::npos;
    // The backend "nccl", unlike "nccl2", may also retire a call that has timed out.
    const bool has_retired = !backend.ends_with("ccl") && item["retired"].integer() == 1;
    entry.state = on_stream && state != "started" ? State::kQueued : State::kStarted;
    if (!on_stream) entry.flags |= Entry::kNoEnd;
    if (state != "completed" && !has_retired) return;
    entry.state = State::kDone;
    if (const auto milliseconds = item["duration_ms"].number()) {
      entry.finished =
          to_time(entry.started + static_cast<__int128_t>(std::max(*milliseconds, 0.0) * 1e6));
    }
    // Aborting a communicator ends its kernels, so a call that has timed out can look completed.
    const Time timeout = time("timeout_ms");
    if (timeout > 0 &&
        (time("time_discovered_completed_ns") - entry.issued) / 1'000'000 >= timeout) {
      entry.state = State::kQueued;
      entry.finished = 0;
    }
  }

  // The parts of a coalesced call come first, and only the entry that closes it has a state.
  // Returns false if the parts are not there.
  bool close_coalesced_call(const Entry& closing, std::uint64_t last_transfer) {
    groups_[closing.channel].coalesces = true;
    std::size_t first = rank_.calls.size();
    for (; first > 0 && !parts_[first - 1].is_closed; --first) {
      Entry& part = rank_.calls[first - 1];
      const bool transfers = is_transfer(part.op());
      // Older releases give each transfer of a batch its own number, and close it as a collective.
      const bool belongs = transfers ? part.number == last_transfer || !is_transfer(closing.op())
                                     : part.number == closing.number && !is_transfer(closing.op());
      if (part.channel != closing.channel || !belongs || part.state == State::kDone ||
          transfers != is_transfer(rank_.calls.back().op())) {
        break;
      }
      part.state = closing.state;
      if (transfers) part.number = last_transfer;
      parts_[first - 1].is_closed = true;
    }
    if (first == rank_.calls.size()) return false;
    if (first == 0) end_of_first_closed_ = std::ssize(rank_.calls);
    return true;
  }

  // A dump of only the unfinished calls leaves out the closing entry of a finished coalesced call,
  // but still has its parts, which look unfinished. This marks them as done. They are recognised by
  // sharing a number, or by having the number that their group has finished last. For a transfer,
  // that number must not also be the number of the collective before it.
  void finish_unclosed_parts(const GroupStatus& status) {
    const auto last_finished = [&](const Entry& entry) {
      const auto row = status.by_id.find(groups_[entry.channel].id);
      return row != status.by_id.end() ? row->second.finished : 0;
    };
    const auto finish = [&](Entry& entry) {
      entry.state = State::kDone;
      groups_[entry.channel].coalesces = true;
      rank_.only_unfinished = true;
    };
    for (std::size_t i = 0; i < rank_.calls.size(); ++i) {
      Entry& entry = rank_.calls[i];
      if (parts_[i].is_closed || entry.number == 0 || entry.has(Entry::kNoEnd)) continue;
      const bool is_ambiguous = is_transfer(entry.op()) && entry.number == parts_[i].collectives;
      if (entry.number == last_finished(entry) && !is_ambiguous) finish(entry);
      // Without counters, single parts would stay behind and seem to lack their peers.
      if (i == 0 || parts_[i - 1].is_closed || last_finished(entry) == 0) continue;
      Entry& before = rank_.calls[i - 1];
      if (before.channel != entry.channel || before.number != entry.number ||
          is_transfer(before.op()) != is_transfer(entry.op()))
        continue;
      finish(before);
      finish(entry);
    }
    for (std::size_t i = 0; i < rank_.calls.size(); ++i) {
      Entry& entry = rank_.calls[i];
      if (groups_[entry.channel].coalesces && !parts_[i].is_closed && entry.number != 0 &&
          entry.number <= last_finished(entry))
        finish(entry);
    }
  }

  GroupStatus read_groups(Json top) {
    GroupStatus status;
    std::multimap<std::int64_t, std::uint32_t> by_creation;
    std::map<std::string_view, std::uint32_t> listed;
    top["pg_config"].for_each_member([&](std::string_view name, Json config) {
      if (name.empty()) {
        Trace& trace = builder_.trace();
        trace.world_size =
            std::max<int>(trace.world_size, to_rank(std::ssize(ranks_in(config["ranks"]))));
        return;
      }
      listed[name] = job_.channel_of(builder_, name, config["desc"].text(), config["ranks"]);
      const std::int64_t position = leading_number(name).value_or(-1);
      status.is_in_order_of_creation &= std::to_string(position) == name;
      by_creation.emplace(position, listed[name]);
    });
    for (const auto& [position, channel] : by_creation) status.channels.push_back(channel);
    for (Group& group : groups_) {
      const auto found = listed.find(group.name);
      group.channel = found != listed.end()
                          ? found->second
                          : job_.channel_of(builder_, group.name, group.description, Json());
      status.channels_by_id[group.id] = group.channel;
      if (group.timeout_ms > 0)
        rank_.timeouts[group.channel] = to_time(__int128_t{group.timeout_ms} * 1'000'000);
      if (const std::uint64_t count = group.collectives_before_transfer; count > 0)
        rank_.counters[group.channel] = {count, count};
    }
    top["pg_status"].for_each_member([&](std::string_view id, Json row) {
      status.by_id[leading_number(id).value_or(-1)] = {
          counter_in(row["last_enqueued_collective"]),
          counter_in(row["last_completed_collective"])};
    });
    return status;
  }

  // A dump does not state its rank. If the file's name does not either, the rank is the only one
  // that is in all of the dump's groups, where there is such a rank.
  void find_rank(const std::string& file, const std::vector<std::uint32_t>& channels) {
    rank_.rank = rank_in_name(file);
    const auto has_it = [&](std::uint32_t channel) {
      const std::vector<int>& members = builder_.trace().group_of(channel).ranks;
      return members.empty() || std::ranges::find(members, rank_.rank) != members.end();
    };
    // The groups that were made last are the smallest, and so the quickest to search.
    if (rank_.rank >= 0 &&
        (channels.empty() || std::any_of(channels.rbegin(), channels.rend(), has_it)))
      return;
    if (rank_.rank >= 0)
      reject("its name says rank ", rank_.rank, ", which is in none of its groups");
    std::map<int, std::size_t> memberships;
    for (const std::uint32_t channel : channels) {
      for (const int member : builder_.trace().group_of(channel).ranks) ++memberships[member];
    }
    std::erase_if(memberships, [&](const auto& each) { return each.second < channels.size(); });
    rank_.rank = memberships.size() == 1 ? memberships.begin()->first : 0;
    if (memberships.size() != 1)
      builder_.trace().gaps.push_back(
          cat(file, " has no rank in its name, so it is taken for rank 0."));
  }

  TraceBuilder& builder_;
  DumpedJob& job_;
  RankTrace rank_;
  std::vector<Group> groups_;
  std::map<std::string, std::uint32_t, std::less<>> groups_by_name_;
  std::vector<Part> parts_;  // For each call.
  std::ptrdiff_t end_of_first_closed_ = 0;
  std::optional<std::int64_t> first_record_;
  std::int64_t last_record_ = 0;
  std::int64_t items_read_ = 0;
  bool lists_finished_calls_ = false;
  bool on_gloo_ = false;
};

}  // namespace

std::unique_ptr<PyTorchReader> flight_recorder_reader(TraceBuilder& builder, DumpedJob& job) {
  return std::make_unique<FlightRecorderReader>(builder, job);
}

}  // namespace stretto::detail::trace
