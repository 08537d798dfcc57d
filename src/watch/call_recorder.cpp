#include "watch/call_recorder.h"

#include <utility>

namespace stretto::detail::watch {
namespace {

constexpr std::size_t kMaxEarlyCalls = 65536;

std::int64_t nanoseconds_of(Clock::time_point time) {
  return Duration(time.time_since_epoch()).count();
}

}  // namespace

void CallRecorder::start(bool has_file, std::uint64_t world_id) {
  has_started_ = true;
  has_file_ = has_file;
  world_id_ = world_id;
  for (const auto& call : std::exchange(early_, {})) {
    if (!has_file) break;
    write_issue(*call);
    write_start(*call);
    if (call->waited != Clock::time_point()) note_wait(*call);
    if (call->ended != Clock::time_point()) note_end(*call);
  }
}

void CallRecorder::note_issue(const std::shared_ptr<LoggedCall>& call) {
  if (has_file_) write_issue(*call);
  if (!has_started_ && early_.size() < kMaxEarlyCalls) early_.push_back(call);
  write_start(*call);
}

void CallRecorder::write_issue(LoggedCall& call) {
  LoggedGroup& group = *call.group;
  if (!std::exchange(group.is_named_in_record, true)) {
    const LoggedChannel& channel = *group.collectives;
    group.channel_in_record =
        record_.name_channel(world_id_ ^ channel.key, channel.info.ranks, group.own_rank,
                             channel.info.name, channel.info.device);
  }
  if (!group.channel_in_record) return;
  const Announcement& announced = call.announcement;
  const int flags = (announced.is_blocking ? record::Issue::kBlocking : 0) |
                    (announced.has_unknown_splits ? record::Issue::kNoSplits : 0) |
                    (call.is_end_unknown ? record::Issue::kNoEnd : 0);
  std::vector<std::uint64_t> splits = announced.in_splits;
  splits.insert(splits.end(), announced.out_splits.begin(), announced.out_splits.end());
  call.entry_in_record =
      record_.issue({.time = nanoseconds_of(call.issued),
                     .signature = announced.signature,
                     .in = announced.in_total,
                     .out = announced.out_total,
                     .tag = 0,
                     .channel = *group.channel_in_record,
                     .lengths = {static_cast<std::uint16_t>(announced.in_splits.size()),
                                 static_cast<std::uint16_t>(announced.out_splits.size()), 0, 0},
                     .label_bytes = 0,
                     .flags = static_cast<std::uint8_t>(flags),
                     .site = announced.site.index(),
                     .part = 0},
                    splits);
}

void CallRecorder::write_start(const LoggedCall& call) {
  Call started;
  started.entry = call.entry_in_record;
  started.site = call.view.site;
  record_.log_start(started, call.view.signature, call.view.count, call.view.shown_number,
                    call.group->label);
}

void CallRecorder::note_wait(const LoggedCall& call) {
  if (call.entry_in_record == 0) return;
  record_.add(record::Kind::kWait, call.entry_in_record, -1, {}, nanoseconds_of(call.waited));
}

void CallRecorder::note_end(const LoggedCall& call) {
  if (call.entry_in_record == 0) return;
  const bool has_failed = call.view.state == CallState::kFailed;
  record_.add(record::Kind::kEnd, call.entry_in_record, -1,
              has_failed ? std::optional(ErrorKind::kAborted) : std::nullopt,
              nanoseconds_of(call.ended));
}

}  // namespace stretto::detail::watch
