#include "trace/summary.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <string>

#include "trace/exposure.h"
#include "trace/json_out.h"

namespace stretto::detail::trace {
namespace {

constexpr int kUnknownOperation = static_cast<int>(Op::kRecv) + 1;

std::string_view name_of_operation(int order) {
  return order == kUnknownOperation ? Entry::kUnknownOperation : name_of(static_cast<Op>(order));
}

}  // namespace

void Totals::Sum::add(const Sum& other) {
  calls += other.calls;
  bytes += other.bytes;
  seconds += other.seconds;
  exposed += other.exposed;
  hidden += other.hidden;
}

void Totals::add(const Totals& other) {
  for (const auto& [key, sum] : other.sums) sums[key].add(sum);
  timed |= other.timed;
  unfinished += other.unfinished;
}

int size_class_of(const Entry& entry) {
  return static_cast<int>(std::bit_width(std::max<std::uint64_t>(entry.bytes(), 2) - 1) + 3) / 4;
}

Totals totals_of(const RankTrace& rank) {
  Totals totals;
  const auto sum_for = [&](const Entry& entry) -> Totals::Sum& {
    const int operation =
        entry.has(Entry::kNoOp) ? kUnknownOperation : static_cast<int>(entry.op());
    return totals.sums[{operation, entry.channel, size_class_of(entry)}];
  };
  for (const Entry& entry : rank.calls) {
    sum_for(entry).add({1, static_cast<double>(entry.bytes()),
                        entry.is_timed() ? to_seconds(entry.finished - entry.started) : 0});
    if (entry.is_open()) ++totals.unfinished;
    totals.timed |= entry.is_timed();
  }
  for_each_stretch(rank, [&](const Stretch& stretch) {
    Totals::Sum& sum = sum_for(*stretch.call);
    if (stretch.is_exposed) {
      sum.exposed += to_seconds(stretch.time.length());
    } else {
      sum.hidden += to_seconds(stretch.time.length());
    }
  });
  return totals;
}

std::string summary_json(const Trace& trace, const std::map<int, Totals>& by_rank) {
  std::map<int, Totals::Sum> by_operation;
  std::map<std::uint32_t, Totals::Sum> by_channel;
  std::map<int, Totals::Sum> by_size;
  std::map<int, Totals::Sum> of_ranks;
  Totals all;
  Totals::Sum whole;
  for (const auto& [rank, totals] : by_rank) {
    all.add(totals);
    Totals::Sum& of_rank = of_ranks[rank];
    for (const auto& [key, sum] : totals.sums) of_rank.add(sum);
  }
  for (const auto& [key, sum] : all.sums) {
    by_operation[std::get<0>(key)].add(sum);
    by_channel[std::get<1>(key)].add(sum);
    by_size[std::get<2>(key)].add(sum);
    whole.add(sum);
  }
  JsonOut out;
  const auto table = [&](const auto& sums, auto name) {
    return [&, name] {
      out.array([&] {
        for (const auto& [key, sum] : sums) {
          out.object([&, &key = key] { name(key); }, "calls", sum.calls, "bytes",
                     static_cast<std::int64_t>(std::min(sum.bytes, 9e18)), "seconds", sum.seconds,
                     "exposed_seconds", sum.exposed, "hidden_seconds", sum.hidden);
        }
      });
    };
  };
  const auto counts = [&] {
    for (const auto& [operation, sum] : by_operation)
      out.members(name_of_operation(operation), sum.calls);
  };
  const auto operation = [&](int order) { out.members("operation", name_of_operation(order)); };
  const auto group = [&](std::uint32_t channel) {
    out.members("group", trace.group_of(channel).name, "stream", trace.channels[channel].stream,
                "ranks", trace.group_of(channel).ranks, "title", trace.title_of(channel));
  };
  const auto size = [&](int size_class) { out.members("most_bytes", most_bytes_of(size_class)); };
  const auto rank = [&](int number) { out.members("rank", number); };
  out.object(
      "format", name_of(trace.format), "timed", all.timed, "calls", [&] { out.object(counts); },
      "exposed_seconds", whole.exposed, "hidden_seconds", whole.hidden, "unfinished",
      all.unfinished, "by_operation", table(by_operation, operation), "by_group",
      table(by_channel, group), "by_size", table(by_size, size), "by_rank", table(of_ranks, rank),
      "notes", trace.notes);
  return out.text();
}

}  // namespace stretto::detail::trace
