// The two exports that draw calls along a time axis: Perfetto's, and the HTML report's.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "trace/disagreement.h"
#include "trace/export.h"
#include "trace/json_out.h"
#include "trace/protobuf.h"

namespace stretto::detail::trace {
namespace {

constexpr std::size_t kMaxDrawn = 100'000;
constexpr std::size_t kMaxInMatrix = 256;

// The field numbers and enumerations of perfetto_trace.proto.
namespace perfetto {
constexpr int kTracePacket = 1;

constexpr int kPacketTimestamp = 8;
constexpr int kPacketSequenceId = 10;
constexpr int kPacketTrackEvent = 11;
constexpr int kPacketTrackDescriptor = 60;

constexpr int kTrackUuid = 1;
constexpr int kTrackName = 2;
constexpr int kTrackProcess = 3;
constexpr int kTrackParentUuid = 5;

constexpr int kProcessPid = 1;
constexpr int kProcessName = 6;

constexpr int kEventAnnotation = 4;
constexpr int kEventType = 9;
constexpr int kEventTrackUuid = 11;
constexpr int kEventName = 23;

constexpr int kAnnotationUint = 3;
constexpr int kAnnotationString = 6;
constexpr int kAnnotationName = 10;

constexpr int kSliceBegin = 1;
constexpr int kSliceEnd = 2;
}  // namespace perfetto

void annotate(Proto& event, std::string_view name, std::string_view value) {
  using namespace perfetto;
  event.message(kEventAnnotation,
                Proto().text(kAnnotationName, name).text(kAnnotationString, value));
}

void annotate(Proto& event, std::string_view name, std::uint64_t value) {
  using namespace perfetto;
  event.message(kEventAnnotation,
                Proto().text(kAnnotationName, name).number(kAnnotationUint, value));
}

constexpr std::array kStates = {"queued", "unfinished", "done", "failed"};
const char* state_of(const Entry& entry) {
  return kStates.at(static_cast<std::size_t>(entry.state));
}

// The bytes that a rank sent, by receiver. An all-reduce counts as a reduce-scatter and an
// all-gather.
std::map<int, double> bytes_sent(const Trace& trace, const RankTrace& rank) {
  std::map<int, double> sent;
  std::map<std::uint32_t, double> to_each;
  for (const Entry& entry : rank.calls) {
    const std::vector<int>& members = trace.group_of(entry.channel).ranks;
    const auto item = static_cast<double>(size_of(entry.signature.dtype));
    const Op op = entry.op();
    if (entry.has(Entry::kNoRoot) || op == Op::kRecv) continue;
    if (op == Op::kSend || has_root(op) || !rank.details_of(entry).in_splits.empty()) {
      for (int group_rank = 0; group_rank < std::ssize(members); ++group_rank) {
        sent[members[group_rank]] +=
            item * static_cast<double>(send_count(trace, {&rank, &entry}, group_rank));
      }
    } else {
      // The share of its input that the rank sends to each peer.
      double share = 1 / static_cast<double>(members.size());
      if (op == Op::kAllReduce) share *= 2;
      if (op == Op::kAllGather) share = 1;
      to_each[entry.channel] += item * static_cast<double>(entry.in) * share;
    }
  }
  for (const auto& [channel, bytes] : to_each) {
    for (const int member : trace.group_of(channel).ranks) sent[member] += bytes;
  }
  sent[rank.rank] = 0;
  return sent;
}

// A call as it is drawn. Calls of one stream that overlap in time lie in different rows.
struct Bar {
  const Entry* entry;
  std::size_t row;
  Interval time;
};

struct RankTimeline {
  std::vector<std::string> rows;
  std::vector<Bar> bars;
};

// Lays out the rank's last `max_calls` calls. A call that never ended lasts until `end`.
RankTimeline lay_out(const Trace& trace, const RankTrace& rank, Time end, std::size_t max_calls) {
  RankTimeline timeline;
  for (std::size_t i = rank.calls.size() - std::min(max_calls, rank.calls.size());
       i < rank.calls.size(); ++i) {
    const Entry& entry = rank.calls[i];
    const Time begin = entry.started != 0 ? entry.started : entry.issued;
    const Time known = trace.timed() ? entry.finished : entry.waited;
    timeline.bars.push_back(
        {&entry, 0, {begin, std::max(begin, entry.state < State::kDone ? end : known)}});
  }
  std::ranges::stable_sort(timeline.bars, {}, [](const Bar& bar) { return bar.time.begin; });
  std::map<std::string, std::multimap<Time, std::size_t>>
      rows_by_name;  // The rows of each stream or group, by the time from which they are free.
  for (Bar& bar : timeline.bars) {
    const std::string& stream = trace.channels[bar.entry->channel].stream;
    const std::string name = stream.empty() ? trace.group_of(bar.entry->channel).name : stream;
    auto& free_at = rows_by_name[name];
    const auto after = free_at.upper_bound(bar.time.begin);
    if (after != free_at.begin()) {
      bar.row = free_at.extract(std::prev(after)).mapped();
    } else {
      bar.row = timeline.rows.size();
      timeline.rows.push_back(free_at.empty() ? name : cat(name, " (", free_at.size() + 1, ")"));
    }
    free_at.emplace(bar.time.end, bar.row);
  }
  return timeline;
}

}  // namespace

// Each rank becomes a process, and each row of its timeline a track in that process.
std::string to_perfetto(const Trace& trace) {
  using namespace perfetto;
  Proto file;
  std::uint64_t tracks = 0;
  const Time end = trace.span().end;
  const auto packet = [&](int field, const Proto& content, Time time) {
    file.message(kTracePacket, Proto()
                                   .number(kPacketTimestamp, time)
                                   .number(kPacketSequenceId, 1)
                                   .message(field, content));
  };
  for (const auto& [number, rank] : trace.ranks) {
    const RankTimeline timeline = lay_out(trace, rank, end, rank.calls.size());
    const std::uint64_t process = ++tracks;
    const Proto descriptor =
        Proto().number(kProcessPid, number + 1).text(kProcessName, cat("rank ", number));
    packet(kPacketTrackDescriptor,
           Proto().number(kTrackUuid, process).message(kTrackProcess, descriptor), 0);
    for (const std::string& row : timeline.rows) {
      const Proto track = Proto()
                              .number(kTrackUuid, ++tracks)
                              .text(kTrackName, row)
                              .number(kTrackParentUuid, process);
      packet(kPacketTrackDescriptor, track, 0);
    }
    for (const auto& [entry, row, time] : timeline.bars) {
      const std::uint64_t track = process + 1 + row;
      Proto begin;
      begin.number(kEventType, kSliceBegin)
          .number(kEventTrackUuid, track)
          .text(kEventName, name_of(entry->op()));
      annotate(begin, "call", trace.describe(*entry));
      annotate(begin, "group", trace.group_of(entry->channel).name);
      annotate(begin, "number", entry->number);
      annotate(begin, "bytes", entry->bytes());
      annotate(begin, "label", rank.details_of(*entry).label);
      annotate(begin, "state", state_of(*entry));
      packet(kPacketTrackEvent, begin, time.begin);
      packet(kPacketTrackEvent,
             Proto().number(kEventType, kSliceEnd).number(kEventTrackUuid, track), time.end);
    }
  }
  return file.bytes;
}

std::string to_timeline(const Trace& trace) {
  const Interval span = trace.span();
  JsonOut out;
  // Each different text is written once, and the bars refer to it by number.
  std::map<std::string, std::size_t> texts;
  const auto text_number = [&](const std::string& text) {
    return texts.try_emplace(text, texts.size()).first->second;
  };
  const auto write_bar = [&](const RankTrace& rank, const Bar& bar) {
    const Entry& entry = *bar.entry;
    out.array(bar.row, bar.time.begin - span.begin, bar.time.end - span.begin,
              entry.waited != 0 ? entry.waited - span.begin : -1, entry.number,
              text_number(std::string(name_of(entry.op()))),
              text_number(cat(trace.describe(entry), " in ", trace.name_of(entry.channel))),
              text_number(rank.details_of(entry).label), text_number(state_of(entry)));
  };
  const auto write_ranks = [&] {
    for (const auto& [number, rank] : trace.ranks) {
      const RankTimeline timeline =
          lay_out(trace, rank, span.end, std::max<std::size_t>(kMaxDrawn / trace.ranks.size(), 1));
      const auto bars = [&, &rank = rank] {
        for (const Bar& bar : timeline.bars) write_bar(rank, bar);
      };
      const auto sent = [&, &rank = rank] {
        if (trace.ranks.size() > kMaxInMatrix) return;
        for (const auto& [receiver, bytes] : bytes_sent(trace, rank)) out.array(receiver, bytes);
      };
      out.object(
          "rank", number, "calls", rank.calls.size(), "rows", timeline.rows, "bars",
          [&] { out.array(bars); }, "sent", [&] { out.array(sent); });
    }
  };
  const auto write_texts = [&] {
    std::vector<std::string_view> ordered(texts.size());
    for (const auto& [text, index] : texts) ordered[index] = text;
    out.add(ordered);
  };
  out.object(
      "timed", trace.timed(), "ranks", [&] { out.array(write_ranks); }, "texts", write_texts);
  return out.text();
}

}  // namespace stretto::detail::trace
