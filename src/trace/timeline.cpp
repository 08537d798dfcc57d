// The exports that are pictures of time: Perfetto's, and the report's.

#include "base/text.h"
#include "trace/disagreement.h"
#include "trace/export.h"
#include "trace/json_out.h"
#include "trace/protobuf.h"

namespace stretto::detail::trace {
namespace {

constexpr std::size_t kMaxDrawn = 100'000;
constexpr std::size_t kMaxInMatrix = 256;

constexpr std::array kStates = {"queued", "unfinished", "done", "failed"};
const char* state_of(const Entry& entry) {
  return kStates.at(static_cast<std::size_t>(entry.state));
}

// By taker. An all-reduce counts as a reduce-scatter and an all-gather.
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
      const double share = op == Op::kAllGather ? 1
                                                : (op == Op::kAllReduce ? 2 : 1) /
                                                      static_cast<double>(members.size());
      to_each[entry.channel] += item * static_cast<double>(entry.in) * share;
    }
  }
  for (const auto& [channel, bytes] : to_each) {
    for (const int member : trace.group_of(channel).ranks) sent[member] += bytes;
  }
  sent[rank.rank] = 0;
  return sent;
}

// A call's place in a picture. Calls of one stream that overlap lie in different lanes.
struct Bar {
  const Entry* entry;
  std::size_t row;
  Interval time;
};

struct RankTimeline {
  std::vector<std::string> rows;
  std::vector<Bar> bars;
};

// Of the last `max_calls` calls. One that never ended lasts until `end`.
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
      rows_by_name;  // Rows, by when they are free.
  for (Bar& bar : timeline.bars) {
    const std::string& stream = trace.channels[bar.entry->channel].stream;
    const std::string name = stream.empty() ? trace.group_of(bar.entry->channel).name : stream;
    auto& free_at = rows_by_name[name];
    const auto after = free_at.upper_bound(bar.time.begin);
    bar.row = after == free_at.begin() ? timeline.rows.size()
                                       : free_at.extract(std::prev(after)).mapped();
    if (bar.row == timeline.rows.size())
      timeline.rows.push_back(free_at.empty() ? name : cat(name, " (", free_at.size() + 1, ")"));
    free_at.emplace(bar.time.end, bar.row);
  }
  return timeline;
}

}  // namespace

// The field numbers are those of perfetto_trace.proto.
std::string to_perfetto(const Trace& trace) {
  Proto file;
  std::uint64_t tracks = 0;
  const Time end = trace.span().end;
  const auto packet = [&](int field, const Proto& content, Time time) {
    file.message(1, Proto().number(8, time).number(10, 1).message(field, content));
  };
  for (const auto& [number, rank] : trace.ranks) {
    const RankTimeline timeline = lay_out(trace, rank, end, rank.calls.size());
    const std::uint64_t process = ++tracks;
    packet(60,
           Proto()
               .number(1, process)
               .message(3, Proto().number(1, number + 1).text(6, cat("rank ", number))),
           0);
    for (const std::string& row : timeline.rows)
      packet(60, Proto().number(1, ++tracks).text(2, row).number(5, process), 0);
    for (const auto& [entry, row, time] : timeline.bars) {
      Proto begin =
          Proto().number(9, 1).number(11, process + 1 + row).text(23, name_of(entry->op()));
      begin.message(4, Proto().text(10, "call").text(6, trace.describe(*entry)))
          .message(4, Proto().text(10, "group").text(6, trace.group_of(entry->channel).name))
          .message(4, Proto().text(10, "number").number(3, entry->number))
          .message(4, Proto().text(10, "bytes").number(3, entry->bytes()))
          .message(4, Proto().text(10, "label").text(6, rank.details_of(*entry).label))
          .message(4, Proto().text(10, "state").text(6, state_of(*entry)));
      packet(11, begin, time.begin);
      packet(11, Proto().number(9, 2).number(11, process + 1 + row), time.end);
    }
  }
  return file.bytes;
}

std::string to_timeline(const Trace& trace) {
  const Interval span = trace.span();
  JsonOut out;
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
