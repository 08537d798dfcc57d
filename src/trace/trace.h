#pragma once

// The calls of a job, whichever format they were read from.

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "call/call.h"
#include "shm/liveness.h"

namespace stretto::detail::trace {

inline constexpr std::int64_t kMaxTracedRanks = 1 << 20;
inline constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 40;

// Nanoseconds, from 1 to kLatest. Zero means unknown.
using Time = std::int64_t;
inline constexpr Time kMaxTime = Time{1} << 62;

constexpr Time to_time(__int128_t nanoseconds) {
  return static_cast<Time>(std::clamp<__int128_t>(nanoseconds, 1, kMaxTime));
}

constexpr double to_seconds(Time span) { return static_cast<double>(span) / 1e9; }

struct Interval {
  Time begin = 0;
  Time end = 0;
};

// In the order in which they are preferred where a folder holds several.
enum class Format : std::uint8_t { kRecord, kFlightRecorder, kKineto, kExecutionTrace };

enum class State : std::uint8_t { kQueued, kStarted, kDone, kFailed };

// Splits are in elements, and empty where all are equal. So is the shape of a vector.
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
  enum Flags : std::uint8_t {
    kBlocking = 1,
    // What its format does not tell.
    kNoRoot = 2,
    kNoReduction = 4,
    kNoSplits = 8,
    kNoDType = 16,
  };

  Op op() const { return signature.op; }
  bool has(Flags flag) const { return (flags & flag) != 0; }
  std::uint64_t bytes() const { return std::max(in, out) * size_of(signature.dtype); }
  // The elements that go from one rank to one other, where all pieces are equal.
  std::uint64_t count_per_peer(std::size_t size) const;

  Signature signature;   // The root or peer is a place in the group.
  std::uint64_t in = 0;  // Elements, in all.
  std::uint64_t out = 0;
  std::uint64_t number = 0;  // On its channel, where sends and receives are counted apart.
  Time issued = 0;
  Time started = 0;
  Time finished = 0;
  Time waited = 0;  // When the program began to wait for it.
  std::int32_t tag = 0;
  std::uint32_t channel = 0;
  std::uint32_t details = 0;
  std::uint16_t part = 0;  // Of a call with several tensors.
  State state = State::kDone;
  std::uint8_t flags = 0;
};

struct TracedGroup {
  int group_rank_of(int rank) const;  // -1 if it is no member.

  std::string name;
  std::vector<int> ranks;
  bool guessed = false;  // The trace does not list its ranks.
};

struct TracedChannel {
  std::uint32_t group = 0;
  std::string stream;
};

struct RankTrace {
  const CallDetails& details_of(const Entry& entry) const { return details[entry.details]; }

  int rank = 0;
  std::string file = {};
  std::string host = {};
  std::deque<Entry> calls = {};  // In the order of issue.
  std::vector<CallDetails> details = {CallDetails()};
  std::vector<Interval> kernels = {};  // When a GPU computed.
  bool wrapped = false;                // Its first calls are gone.
  bool truncated = false;              // Its last calls are gone.
  ExitState exit_state = ExitState::kClean;
  Time read_at = 0;  // For a rank that still runs.
  std::string first_error = {};
};

struct Trace {
  const TracedGroup& group_of(std::uint32_t channel) const {
    return groups[channels[channel].group];
  }
  // `group "dp", stream "tables"`.
  std::string name_of(std::uint32_t channel) const;
  // `group "dp", call 412`.
  std::string where(const Entry& entry) const;
  // "all_reduce(float32[300], sum)", with what is known.
  std::string describe(const Entry& entry) const;
  // An execution trace's times only give the order of its calls.
  bool timed() const { return format != Format::kExecutionTrace; }
  // From the first time to the last.
  Interval span() const;
  // Members of groups that have no file.
  std::vector<int> missing_ranks() const;
  std::vector<int> missing_from(const TracedGroup& group) const;

  Format format = Format::kRecord;
  std::vector<TracedGroup> groups = {};
  std::vector<TracedChannel> channels = {};
  std::map<int, RankTrace> ranks = {};
  std::vector<std::string> notes = {};
};

STRETTO_API std::string_view name_of(Format format);
using detail::name_of;

// A rank's calls, and where they came from.
struct RankCall {
  const RankTrace* rank = nullptr;
  const Entry* entry = nullptr;  // Null if it has none.
};

// Of the first party that has one.
const Entry& any_entry(std::span<const RankCall> participants);

// Calls `visit` for each collective call of a channel, in order, with a party for each member that
// has a file. It stops when `visit` returns false.
void for_each_collective(
    const Trace& trace, const std::function<bool(std::uint32_t, std::span<const RankCall>)>& visit);

// A rank's issues and waits, in order.
struct ProgramEvent {
  Time time;
  bool is_wait;
  std::size_t call;
};
std::vector<ProgramEvent> program_events(const std::deque<Entry>& calls);

}  // namespace stretto::detail::trace
