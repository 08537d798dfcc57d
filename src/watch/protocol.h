#pragma once

// What the watcher's judge asks the ranks, and what they answer. See watcher.h for the whole.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "base/clock.h"
#include "call/call.h"
#include "call/check.h"
#include "status/thread_state.h"

namespace stretto::detail::watch {

// A channel is a series of calls that all its ranks must make: the collectives of a group on one
// backend, or the sends from one rank to another with their receives. Its key is the same on all.
using ChannelKey = std::uint64_t;

struct ChannelInfo {
  static auto fields(auto& self) {
    return std::tie(self.name, self.device, self.ranks, self.timeout, self.is_stream_ordered,
                    self.group);
  }
  bool is_pair() const { return group != 0; }
  // A backend without streams pairs sends and receives by their tags, which are unknown.
  bool is_compared() const { return ranks.size() > 1 && (!is_pair() || is_stream_ordered); }
  // `group "dp"`.
  std::string label() const;

  std::string name = {};
  std::string device = {};      // It is empty unless the group has several backends.
  std::vector<int> ranks = {};  // Global ranks. A pair has its sender and its receiver.
  Duration timeout = kForever;
  // Its calls return before they run, as NCCL's do, and may then hold up those of other channels.
  bool is_stream_ordered = false;
  ChannelKey group = 0;  // For a pair, the channel of its group's collectives.
};

// Hashes of a call, or their sums over a channel's calls. They are equal on ranks that have made
// the same calls.
struct Sums {
  // It covers the operation, the root, the sizes and a known reduction. It covers the dtype of a
  // reduction, and of any other call only the size of its elements.
  std::uint64_t calls = 0;
  std::uint64_t dtypes = 0;   // STRETTO_LOOSE_DTYPES lets these differ.
  std::uint64_t lines = 0;    // It covers the call site, in which ranks may always differ.
  std::uint64_t balance = 0;  // See balance_of. This one is not equal, but adds up to zero.
};

struct ChannelProgress {
  std::uint64_t issued = 0;
  Sums sums = {};
  std::uint64_t captured = 0;  // The calls that went into a graph, and are not among `issued`.
  bool receives_from_any = false;
};

// The answer to Question::kProgress.
struct RankProgress {
  static auto fields(auto& self) {
    return std::tie(self.channels, self.version, self.oldest_open, self.since_last_end,
                    self.has_failed_call, self.has_forgotten_groups, self.waits_only_on_stream,
                    self.threads, self.is_leaving);
  }
  ChannelProgress on(ChannelKey key) const {
    const auto found = channels.find(key);
    return found != channels.end() ? found->second : ChannelProgress();
  }

  std::map<ChannelKey, ChannelProgress> channels = {};
  std::uint64_t version = 0;  // It changes with the answer to Question::kOpenCalls.
  Duration oldest_open = {};  // The age of the oldest call that is not known to have ended.
  Duration since_last_end = kForever;
  bool has_failed_call = false;
  bool has_forgotten_groups = false;  // `channels` lacks some that were destroyed long ago.
  // `threads` counts a thread as waiting although only its stream does, so it may still be running.
  bool waits_only_on_stream = false;
  ThreadState threads = ThreadState::kRunning;  // See Question::kExamineThreads.
  bool is_leaving = false;                      // It will issue nothing more.
};

enum class CallState : std::uint8_t {
  kInBackend,   // The backend has not returned yet.
  kRunning,     // Its end will be seen.
  kUnobserved,  // Nothing tells when it ends.
  kFinished,
  kFailed,
  kRefused,  // The backend has thrown, so the call has no number.
};

struct CallView {
  // `all_reduce(float32[300])`.
  std::string describe() const { return detail::describe(signature, count); }
  // `group "dp", call 3`.
  std::string where(const ChannelInfo& info) const;

  ChannelKey channel = 0;
  std::uint64_t number = 0;        // On its channel, from 1.
  std::uint64_t shown_number = 0;  // A group's sends and receives share one count in messages.
  Signature signature;             // With a global root.
  std::uint64_t count = 0;
  Sums terms;
  Duration age = {};
  Duration timeout = {};     // Zero means the channel's.
  std::uint64_t stream = 0;  // The device's stream, or on the CPU the thread.
  std::uint64_t order = 0;   // Among all of its rank's calls, from 1.
  // If it is awaited, it holds up only those calls on its stream whose order is above this.
  std::uint64_t awaited_after = 0;
  std::uint64_t batch = 0;  // Calls of one rank with the same batch, other than 0, run together.
  Site site;
  CallState state = CallState::kInBackend;
  bool is_awaited = false;  // A thread or a stream waits for it.
  bool is_on_device = false;
};

// The answer to Question::kOpenCalls and Question::kHistory. The calls are in the order of issue.
struct CallList {
  static auto fields(auto& self) {
    return std::tie(self.progress, self.calls, self.sites, self.counts);
  }
  SiteText site_of(const CallView& call) const { return sites.at(call.site.index()); }

  RankProgress progress = {};
  std::vector<CallView> calls = {};
  std::map<std::uint16_t, SiteText> sites = {};
  std::vector<Counts> counts = {};  // Announcement::counts, if a single call was asked for.
};

// The calls of a channel whose numbers are above `after`, up to and including `last`.
struct CallRange {
  ChannelKey channel = 0;
  std::uint64_t after = 0;
  std::uint64_t last = 0;
};

// The answer to Question::kSums. A rank leaves out the channels on which it has not come so far.
// `lines` is summed over the range, and the others from the first call on.
struct RangeSums {
  Sums sums;
  bool has_lines = false;  // It is false if the start of the range has been forgotten.
};
using SumsByChannel = std::map<ChannelKey, RangeSums>;

// Something for a rank to print.
struct Report {
  static auto fields(auto& self) {
    return std::tie(self.subject, self.text, self.is_fatal, self.kind, self.at_fault);
  }

  std::string subject = {};  // Only the first report on each subject is printed.
  std::string text = {};
  bool is_fatal = false;  // It is certain that the job cannot go on.
  ErrorKind kind = ErrorKind::kMismatch;
  std::vector<int> at_fault = {};
};

enum class Question : std::uint8_t {
  kPing,
  kProgress,
  kChannels,        // It takes a list of keys, and gives a map from those to their ChannelInfo.
  kSums,            // It takes a list of CallRange. The calls before those are not needed any more.
  kHistory,         // It takes a CallRange.
  kOpenCalls,       // The calls that are not known to have finished.
  kExamineThreads,  // For a while, keep RankProgress::threads up to date.
  kReport,          // It takes a Report.
  kHandOver,        // The judge is leaving. It takes the last RankProgress of those that have left.
};

// What precedes a question's argument.
struct QuestionHead {
  std::uint64_t world = 0;  // The id of the watcher's group. A process may watch several in turn.
  std::int32_t judge = 0;
  Question question = Question::kProgress;
};

}  // namespace stretto::detail::watch
