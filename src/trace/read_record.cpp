#include "trace/read_record.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/numbers.h"
#include "record/format.h"

namespace stretto::detail::trace {
namespace {

using record::Kind;

class RecordReader {
 public:
  RecordReader(const Source& source, TraceBuilder& builder) : source_(source), builder_(builder) {}

  RankTrace read() && {
    read_header();
    read_names();
    constexpr std::uint64_t kSlotsAtOnce = 16384;
    std::vector<record::Slot> slots;
    std::uint64_t damaged = 0;
    for (std::uint64_t position = header_.positions - std::min(header_.positions, header_.slots);
         position < header_.positions;) {
      const std::uint64_t index = position % header_.slots;
      slots.resize(std::min({kSlotsAtOnce, header_.slots - index, header_.positions - position}));
      const std::uint64_t offset =
          record::kHeaderBytes + header_.names_bytes + index * sizeof(record::Slot);
      const std::size_t got = read_into(offset, std::span(slots));
      for (const record::Slot& slot : std::span(slots).first(got)) {
        if (!read_slot(slot, position)) ++damaged;
        ++position;
      }
      if (got == slots.size()) continue;
      // The file ends early. In a ring that has wrapped, the newest calls come first in the file,
      // so reading goes on with the next lap.
      const std::uint64_t rest_of_lap = header_.slots - index - got;
      rank_.truncated |= rest_of_lap >= header_.positions - position;
      note("it ends early; what is there has been used");
      if (rank_.truncated) break;
      position += rest_of_lap;
      mark_unfinished_as_done();
    }
    // A writer that is running, or was killed, leaves a few slots half written.
    if (damaged > 64 && !source_.running) note(cat(damaged, " of its slots are damaged"));
    number_queued_calls();
    return std::move(rank_);
  }

 private:
  template <class T>
  std::size_t read_into(std::uint64_t offset, std::span<T> items) const {
    return source_.read(offset, {reinterpret_cast<char*>(items.data()), items.size_bytes()}) /
           sizeof(T);
  }

  void note(const std::string& text) {
    builder_.trace().notes.push_back(cat(source_.name, ": ", text, "."));
  }

  Time time_of(std::int64_t time) const {
    return to_time(__int128_t{time} + header_.wall_offset + header_.host_offset);
  }

  void read_header() {
    if (read_into(0, std::span(&header_, 1)) == 0) reject("it ends within its header");
    if (header_.version < 1 || header_.version > record::kVersion) {
      reject("its format has version ", header_.version,
             ", but this Stretto reads only versions 1 to ", record::kVersion);
    }
    if (header_.rank < 0 || header_.rank >= kMaxTracedRanks || header_.slots == 0 ||
        header_.slots > std::uint64_t{1} << 28 || header_.positions >> 62 != 0 ||
        header_.names_bytes > 64 * kMiB || header_.names_used > header_.names_bytes ||
        header_.exit_state > static_cast<std::uint64_t>(ExitState::kKilled)) {
      reject("its header is damaged");
    }
    rank_.rank = header_.rank;
    rank_.host = clean_text(header_.host.view());
    rank_.wrapped = header_.positions > header_.slots;
    rank_.exit_state =
        source_.running ? ExitState::kRunning : static_cast<ExitState>(header_.exit_state);
    rank_.read_at = to_time(__int128_t{time_on(CLOCK_REALTIME).count()} + header_.host_offset);
    std::istringstream lines{std::string(header_.first_error.view())};
    for (std::string line; std::getline(lines, line);) {
      rank_.first_error +=
          cat(rank_.first_error.empty() ? "" : "\n", clean_text(line, line.size()));
    }
  }

  void read_names() {
    std::string names(header_.names_used, 0);
    if (read_into(record::kHeaderBytes, std::span(names)) < names.size())
      reject("it ends before its first call");
    for (std::string_view rest = names; rest.size() >= sizeof(record::ChannelName);) {
      record::ChannelName head{};
      std::memcpy(&head, rest.data(), sizeof head);
      const std::size_t text_at = sizeof head + std::size_t{head.size} * sizeof(int);
      const std::size_t bytes = round_up(text_at + head.name_bytes + head.stream_bytes, 8);
      const bool names_site = head.size == 0 && header_.version >= 2;
      if (bytes > rest.size() || (!names_site && head.own_rank >= head.size))
        reject("its list of groups is damaged");
      if (names_site) {
        read_site(head, rest.substr(text_at));
        rest.remove_prefix(bytes);
        continue;
      }
      std::vector<int> ranks(head.size);
      std::memcpy(ranks.data(), rest.data() + sizeof head, text_at - sizeof head);
      const std::uint32_t channel =
          builder_.channel(cat(head.group), rest.substr(text_at, head.name_bytes), ranks,
                           rest.substr(text_at + head.name_bytes, head.stream_bytes));
      // A file is named by the process's rank in its first group, even if the process has another
      // rank in a later world. So the two ranks change places in this group's list.
      Trace& trace = builder_.trace();
      std::vector<int>& members = trace.groups[trace.channels[channel].group].ranks;
      if (members.size() != ranks.size()) reject("its groups differ from those of the other files");
      std::ranges::replace(members, rank_.rank, int{members[head.own_rank]});
      members[head.own_rank] = rank_.rank;
      channels_.push_back(channel);
      rest.remove_prefix(bytes);
    }
  }

  void read_site(const record::ChannelName& head, std::string_view text) {
    const std::string_view rest = text.substr(head.name_bytes, head.stream_bytes);
    const std::size_t newline = std::min(rest.find('\n'), rest.size());
    SiteText site = {{clean_text(text.substr(0, head.name_bytes))},
                     {clean_text(rest.substr(0, newline))},
                     {clean_text(rest.substr(std::min(newline + 1, rest.size())))}};
    if (head.own_rank <= static_cast<std::uint32_t>(Issuer::kFsdp))
      site.issuer = static_cast<Issuer>(head.own_rank);
    if (head.group >> Site::kIndexBits != 0) return;
    sites_.resize(std::max<std::size_t>(sites_.size(), head.group + 1));
    sites_[head.group] = builder_.intern_site(site);
  }

  void read_span(const record::Span& span) {
    if (!builder_.keeps_details() || span.end < span.begin) return;
    const std::string_view label = span.label.view();
    std::vector<Span>& spans = label == record::Span::kStep ? rank_.steps : rank_.actions;
    spans.push_back({{time_of(span.begin), time_of(span.end)}, clean_text(label)});
  }

  // Returns false if the slot is damaged.
  bool read_slot(const record::Slot& slot, std::uint64_t position) {
    const Kind kind = slot.kind_at(position);
    if (kind != Kind::kMore) words_wanted_ = 0;
    switch (kind) {
      case Kind::kIssue:
        return read_issue(std::bit_cast<record::Issue>(slot.words), position);
      case Kind::kMore:
        if (words_wanted_ > 0) read_continuation(slot.words);
        return true;
      case Kind::kStart: {
        const auto start = std::bit_cast<record::Start>(slot.words);
        if (Entry* entry = find(position - start.issue_before)) {
          entry->number = start.number;
          entry->started = entry->issued;
          if (entry->state == State::kQueued) entry->state = State::kStarted;
        }
        return true;
      }
      case Kind::kBegin:
      case Kind::kEnd:
      case Kind::kWait:
        read_event(kind, std::bit_cast<record::Event>(slot.words));
        return true;
      case Kind::kSpan:
        read_span(std::bit_cast<record::Span>(slot.words));
        return true;
      default:
        return false;
    }
  }

  bool read_issue(const record::Issue& issue, std::uint64_t position) {
    const auto [op, dtype, reduction, flags, root] = issue.signature;
    if (op > Op::kRecv || static_cast<std::size_t>(dtype) >= kDTypes.size() ||
        reduction > ReduceOp::kPremulSum || issue.channel >= channels_.size() ||
        std::max(issue.in, issue.out) > kMaxElements) {
      return false;
    }
    const Time time = time_of(issue.time);
    const auto flag = [](bool is_set, Entry::Flags which) { return is_set ? which : 0; };
    const bool is_blocking = (issue.flags & record::Issue::kBlocking) != 0;
    const int entry_flags =
        flag(is_blocking, Entry::kBlocking) |
        flag(!issue.signature.knows_reduction() && reduces(op), Entry::kNoReduction) |
        flag((issue.flags & record::Issue::kNoSplits) != 0, Entry::kNoSplits) |
        flag((issue.flags & record::Issue::kNoEnd) != 0, Entry::kNoEnd);
    positions_.push_back(position);
    rank_.calls.push_back(
        {.signature = issue.signature,
         .in = issue.in,
         .out = issue.out,
         .issued = time,
         .waited = is_blocking ? time : 0,
         .tag = issue.tag,
         .channel = channels_[issue.channel],
         .part = static_cast<std::uint16_t>(std::min<std::uint32_t>(issue.part, UINT16_MAX)),
         .site = issue.site < sites_.size() ? sites_[issue.site] : std::uint16_t{0},
         .flags = static_cast<std::uint16_t>(entry_flags),
         .state = State::kQueued});
    issue_ = issue;
    more_.clear();
    words_wanted_ = divide_up(issue.label_bytes, sizeof(std::uint64_t));
    for (const std::size_t length : issue.lengths) words_wanted_ += length;
    if (issue.lengths[0] + issue.lengths[1] > 0) rank_.calls.back().flags |= Entry::kNoSplits;
    return true;
  }

  void read_continuation(const record::Words& words) {
    more_.insert(more_.end(), words.begin(), words.end());
    if (more_.size() < words_wanted_) return;
    words_wanted_ = 0;
    Entry& entry = rank_.calls.back();
    if (issue_.lengths[0] + issue_.lengths[1] > 0) entry.flags &= ~Entry::kNoSplits;
    CallDetails details;
    const std::uint64_t* next = more_.data();
    for (int i = 0; auto* list : {&details.in_splits, &details.out_splits, &details.in_shape,
                                  &details.out_shape}) {
      list->assign(next, next + issue_.lengths.at(i++));
      next += list->size();
    }
    if (issue_.label_bytes > 0)
      details.label = clean_text({reinterpret_cast<const char*>(next), issue_.label_bytes});
    entry.details = builder_.intern_details(rank_, std::move(details));
  }

  void read_event(Kind kind, const record::Event& event) {
    Entry* entry = find(event.issue - 1);
    if (entry == nullptr) return;
    const Time time = std::max(time_of(event.time), entry->issued);
    if (kind == Kind::kBegin) entry->started = time;
    if (kind == Kind::kWait) entry->waited = time;
    if (kind != Kind::kEnd) return;
    if (!entry->has(Entry::kNoEnd)) entry->finished = time;
    entry->state = event.error != 0 ? State::kFailed : State::kDone;
    // The watcher does not learn why a call has failed.
    const bool is_watched = (entry->signature.flags & Signature::kWatched) != 0;
    if (event.error != 0 && !is_watched &&
        event.error != static_cast<std::uint64_t>(ErrorKind::kTimeout) + 1) {
      entry->flags |= Entry::kFailedEarly;
    }
    if (entry->op() == Op::kRecv && event.source >= 0)
      entry->signature.root = static_cast<int>(event.source);
  }

  Entry* find(std::uint64_t position) {
    if (!positions_.empty() && positions_.back() == position) return &rank_.calls.back();
    const auto found = std::ranges::lower_bound(positions_, position);
    return found != positions_.end() && *found == position
               ? &rank_.calls[found - positions_.begin()]
               : nullptr;
  }

  // The ends of the unfinished calls may be in the part of the file that is missing.
  void mark_unfinished_as_done() {
    for (Entry& entry : rank_.calls) entry.state = std::max(entry.state, State::kDone);
  }

  // A collective gets its number when it starts, so one that is still queued is given the next
  // number on its channel. This also copies the wait for a call's first part to its other parts.
  void number_queued_calls() {
    std::vector<const Entry*> latest(builder_.trace().channels.size());
    std::map<std::pair<std::uint32_t, std::uint64_t>, Time> waits;
    for (Entry& entry : rank_.calls) {
      if (entry.part > 0 && entry.number != 0) waits[{entry.channel, entry.number}] = 0;
    }
    for (Entry& entry : rank_.calls) {
      if (is_transfer(entry.op())) continue;
      if (const auto wait = waits.find({entry.channel, entry.number}); wait != waits.end()) {
        if (entry.part == 0) wait->second = entry.waited;
        if (wait->second != 0) entry.waited = std::max(wait->second, entry.issued);
      }
      if (entry.part > 0) continue;
      const Entry* before = std::exchange(latest[entry.channel], &entry);
      if (entry.number != 0 || entry.state == State::kDone) continue;
      if (before != nullptr && before->number != 0) entry.number = before->number + 1;
      if (before == nullptr && !rank_.wrapped) entry.number = 1;
    }
  }

  const Source& source_;
  TraceBuilder& builder_;
  record::FileHeader header_{};
  RankTrace rank_;
  // These map the file's own numbers to those of the trace.
  std::vector<std::uint32_t> channels_;
  std::vector<std::uint16_t> sites_;
  std::deque<std::uint64_t> positions_;  // The position in the ring of each call's kIssue slot.
  // These hold the last call while its kMore slots are being read.
  record::Issue issue_{};
  std::vector<std::uint64_t> more_;
  std::size_t words_wanted_ = 0;
};

}  // namespace

RankTrace read_record(const Source& source, TraceBuilder& builder) {
  return RecordReader(source, builder).read();
}

}  // namespace stretto::detail::trace
