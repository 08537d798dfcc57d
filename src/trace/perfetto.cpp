// The export for Perfetto's viewer.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/text.h"
#include "trace/export.h"
#include "trace/lanes.h"
#include "trace/protobuf.h"

namespace stretto::detail::trace {
namespace {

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
    const Lane lane = lay_out(trace, rank, end, rank.calls.size());
    const std::uint64_t process = ++tracks;
    const Proto descriptor =
        Proto().number(kProcessPid, number + 1).text(kProcessName, cat("rank ", number));
    packet(kPacketTrackDescriptor,
           Proto().number(kTrackUuid, process).message(kTrackProcess, descriptor), 0);
    for (const std::string& row : lane.rows) {
      const Proto track = Proto()
                              .number(kTrackUuid, ++tracks)
                              .text(kTrackName, row)
                              .number(kTrackParentUuid, process);
      packet(kPacketTrackDescriptor, track, 0);
    }
    for (const auto& [entry, row, time] : lane.bars) {
      const std::uint64_t track = process + 1 + row;
      Proto begin;
      begin.number(kEventType, kSliceBegin)
          .number(kEventTrackUuid, track)
          .text(kEventName, entry->operation());
      annotate(begin, "call", trace.describe(*entry));
      annotate(begin, "group", trace.group_of(entry->channel).name);
      annotate(begin, "number", entry->number);
      annotate(begin, "bytes", entry->bytes());
      annotate(begin, "label", rank.details_of(*entry).label);
      annotate(begin, "site", trace.sites[entry->site].text.describe());
      annotate(begin, "state", state_of(*entry));
      packet(kPacketTrackEvent, begin, time.begin);
      packet(kPacketTrackEvent,
             Proto().number(kEventType, kSliceEnd).number(kEventTrackUuid, track), time.end);
    }
  }
  return file.bytes;
}

}  // namespace stretto::detail::trace
