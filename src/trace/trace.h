#pragma once

// The calls of a job, whichever format they were read from.
//
// The formats are Stretto's own record, and PyTorch's flight-recorder dump ("a dump"), Kineto
// trace, execution trace and NCCL watchdog log ("a log"). A transfer is a send or a receive. A
// call's site is the place in the user's program that made it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "call/call.h"
#include "call/site.h"
#include "shm/liveness.h"
#include "stretto/export.h"

namespace stretto::detail::trace {

inline constexpr std::int64_t kMaxTracedRanks = 1 << 20;
inline constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 40;

// A time in nanoseconds, from 1 to kMaxTime. Zero means unknown.
using Time = std::int64_t;
inline constexpr Time kMaxTime = Time{1} << 62;

constexpr Time to_time(__int128_t nanoseconds) {
  return static_cast<Time>(std::clamp<__int128_t>(nanoseconds, 1, kMaxTime));
}

constexpr double to_seconds(Time span) { return static_cast<double>(span) / 1e9; }

struct Interval {
  Time length() const { return end - begin; }

  Time begin = 0;
  Time end = 0;
};

// Where a folder holds several formats, only the one that comes first in this list is read.
enum class Format : std::uint8_t { kRecord, kFlightRecorder, kKineto, kExecutionTrace, kLog };

// A queued call has not been seen to start. It may be behind an earlier call of its rank.
enum class State : std::uint8_t { kQueued, kStarted, kDone, kFailed };

// The parts of a call that vary in length. Splits count elements, and are empty if all are equal.
// The shape of a tensor with one dimension is empty too.
struct CallDetails {
  std::vector<std::uint64_t> in_splits = {};
  std::vector<std::uint64_t> out_splits = {};
  std::vector<std::uint64_t> in_shape = {};
  std::vector<std::uint64_t> out_shape = {};
  std::string label = {};

  auto operator<=>(const CallDetails&) const = default;
};

// One rank's call.
struct Entry {
  // The number of a call of which a log tells only that it has timed out.
  static constexpr std::uint64_t kUnknownNumber = UINT64_MAX;
  static constexpr std::string_view kUnknownOperation = "unknown";

  enum Flags : std::uint16_t {
    kBlocking = 1,
    // These mark what the trace's format does not record.
    kNoRoot = 2,
    kNoReduction = 4,
    kNoSplits = 8,
    kNoDType = 16,
    kNoEnd = 32,  // Its state is unreliable: it may count as done though it never ended.
    kNoCount = 64,
    kNoOp = 128,  // The signature tells only whether it is a collective or a transfer.
    // It failed for another cause than its timeout, so an absent rank may merely have been late.
    kFailedEarly = 256,
  };

  Op op() const { return signature.op; }
  std::string_view operation() const { return has(kNoOp) ? kUnknownOperation : name_of(op()); }
  bool is_open() const { return state < State::kDone; }
  bool is_timed() const { return started != 0 && finished >= started; }
  bool has(Flags flag) const { return (flags & flag) != 0; }
  std::uint64_t bytes() const { return std::max(in, out) * size_of(signature.dtype); }
  // The elements that one rank sends to one peer in a group of `size`, if the splits are equal.
  std::uint64_t count_per_peer(std::size_t size) const;

  Signature signature;   // Its root or peer is a rank within the group.
  std::uint64_t in = 0;  // `in` and `out` count the elements of the whole input and output.
  std::uint64_t out = 0;
  // The call's number on its channel. Sends and receives are numbered apart from collectives.
  // It is zero if the call cannot be matched with those of other ranks.
  std::uint64_t number = 0;
  Time issued = 0;
  Time started = 0;
  Time finished = 0;
  Time waited = 0;  // When the program began to wait for it.
  std::int32_t tag = 0;
  std::uint32_t channel = 0;
  std::uint32_t details = 0;  // An index into RankTrace::details.
  std::uint16_t part = 0;  // A call with several tensors has one entry for each, numbered from 0.
  std::uint16_t site = 0;  // An index into Trace::sites.
  std::uint16_t flags = 0;
  State state = State::kDone;
};

struct TracedGroup {
  // Turns a global rank into a rank within the group, or -1 for a non-member.
  int group_rank_of(int rank) const;

  std::string name;
  std::vector<int> ranks;
  bool guessed = false;  // The trace does not list the members, so `ranks` has only those seen.
  bool shares_name = false;
  bool is_sorted = false;
};

// A group and a stream. The collectives of one channel run in order.
struct TracedChannel {
  std::uint32_t group = 0;
  std::string stream;
};

struct TracedSite {
  SiteText text;
  // A hash of the lines, which leaves out the thread and the folders, as those differ among ranks.
  std::uint64_t lines = 0;
};

// A named stretch of a rank's time: a step of the program, or a pipeline's action such as "0F3".
struct Span {
  Interval time;
  std::string label;
};

// The numbers of the last collectives that a rank has issued and finished on a channel.
struct Counters {
  std::uint64_t issued = 0;
  std::uint64_t finished = 0;
};

struct RankTrace {
  const CallDetails& details_of(const Entry& entry) const { return details[entry.details]; }

  int rank = 0;
  std::string file = {};
  std::string host = {};
  std::deque<Entry> calls = {};  // In the order of issue.
  std::vector<CallDetails> details = {CallDetails()};
  // These two are by channel, and have only what the file states.
  std::map<std::uint32_t, Counters> counters = {};
  std::map<std::uint32_t, Time> timeouts = {};
  std::vector<Span> steps = {};
  std::vector<Span> actions = {};
  // The times at which it computed, sorted and disjoint: in a GPU's kernels, or else in operators.
  std::vector<Interval> computing = {};
  bool on_gpu = false;
  bool tells_waits = true;       // The file shows when a call kept the rank from computing.
  bool wrapped = false;          // The ring has wrapped, so the first calls are overwritten.
  bool only_unfinished = false;  // The file leaves out the calls that have finished.
  bool truncated = false;        // The file ends early, so the last calls are missing.
  std::int64_t process = 0;      // The process id, if the file tells it.
  ExitState exit_state = ExitState::kClean;
  Time read_at = 0;  // When the file was read. It matters for a rank that still runs.
  std::string first_error = {};
};

struct Trace {
  const TracedGroup& group_of(std::uint32_t channel) const {
    return groups[channels[channel].group];
  }
  // Names a channel, as in `group "dp", stream "tables"`. Where several groups have one name, it
  // lists the ranks too.
  std::string name_of(std::uint32_t channel) const;
  // The same for a table, as in `dp/tables (ranks 0, 4)`.
  std::string title_of(std::uint32_t channel) const;
  // Locates a call, as in `group "dp", call 412`.
  std::string where(const Entry& entry) const;
  // Describes a call, as in "all_reduce(float32[300], sum)", leaving out what the trace lacks.
  std::string describe(const Entry& entry) const;
  // An execution trace's times only give the order of its calls.
  bool timed() const { return format != Format::kExecutionTrace; }
  // The interval from the earliest time in the trace to the latest.
  Interval span() const;
  // The ranks of the job that have no file.
  std::vector<int> missing_ranks() const;
  // A sentence that says that these ranks have no file or, in a log, no timeout.
  std::string describe_missing(const std::vector<int>& missing) const;
  std::vector<int> missing_from(const TracedGroup& group) const;

  Format format = Format::kRecord;
  std::vector<TracedGroup> groups = {};
  std::vector<TracedChannel> channels = {};
  std::map<int, RankTrace> ranks = {};
  std::vector<TracedSite> sites = {TracedSite()};  // The first is the unknown site.
  int world_size = 0;                              // A lower bound; zero if the files do not tell.
  bool knows_groups = true;
  std::map<int, std::string> logged_errors = {};  // By rank, the first exception in a log.
  std::vector<std::string> notes = {};
  // Sentences on missing evidence, other than missing ranks. Unlike notes, they keep the doctor
  // from calling a job healthy.
  std::vector<std::string> gaps = {};
};

// As rank_list, but a long list ends with the number of the ranks that it leaves out.
std::string short_rank_list(const std::vector<int>& ranks);

// Sorts the intervals, and joins those that are at most `gap` apart.
void merge_intervals(std::vector<Interval>& intervals, Time gap = 0);

STRETTO_API std::string_view name_of(Format format);
using detail::name_of;

// One rank's part in a call.
struct RankCall {
  const RankTrace* rank = nullptr;
  const Entry* entry = nullptr;  // Null if the rank's trace does not have the call.
};

// The entry of the first participant that has one. There must be such a participant.
const Entry& any_entry(std::span<const RankCall> participants);

// Calls `visit` for each collective of each channel, in order, with a RankCall for each member that
// has a file. When `visit` returns false, the rest of that channel is skipped.
void for_each_collective(
    const Trace& trace, const std::function<bool(std::uint32_t, std::span<const RankCall>)>& visit);

// The moment at which a program issued a call, or began to wait for it.
struct ProgramEvent {
  Time time;
  bool is_wait;
  std::size_t call;
};
// A rank's issues and waits, in the order of time.
std::vector<ProgramEvent> program_events(const std::deque<Entry>& calls);

}  // namespace stretto::detail::trace
