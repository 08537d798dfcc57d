#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "sched/language_hooks.h"
#include "watch/announcement.h"
#include "watch/protocol.h"

namespace stretto::detail {
class ProcessStatus;
}

namespace stretto::detail::watch {

struct LoggedGroup;
struct LoggedChannel;
struct LoggedCall;
class CallRecorder;

// This rank's calls on other backends. The hooks write it, and the judge's questions read it. Any
// thread may use it. Its mutex is held only for bookkeeping, and never across a call out of it.
class STRETTO_API CallLog {
 public:
  using GroupHandle = std::shared_ptr<LoggedGroup>;
  using CallHandle = std::shared_ptr<LoggedCall>;

  // `name` is what a message calls the watcher.
  CallLog(ProcessStatus& status, int global_rank, std::string name);
  ~CallLog();

  // `id` is the same on all ranks of the group, and differs between the groups that exist at a
  // time.
  GroupHandle add_group(const std::string& id, ChannelInfo info);
  // The group has been destroyed or aborted, so nobody waits for its calls. It may be repeated.
  void retire_group(const GroupHandle& group);
  void note_captured_call(const GroupHandle& group);

  // A call gets its number only when the backend has taken it, since one that the backend refuses
  // must not count. It returns null for a call whose root is out of range.
  CallHandle announce(const GroupHandle& group, Announcement announcement);
  struct Issued {
    CallState state;
    const void* work = nullptr;  // The address of the call's Work, by which `find` knows it.
    Duration timeout = {};       // Zero means the group's.
  };
  void note_issued(const CallHandle& call, const Issued& issued);
  // Numbers the calls that have been inside their backend for this long, as NCCL's first call is
  // while it connects, and gives up those that their threads have left by an exception.
  void settle_announced(Duration least_age);

  // The running call with this handle, or null.
  CallHandle find(const void* work);
  bool is_running(const CallHandle& call);
  // The calling thread, or its stream, begins to wait for the call.
  void note_wait(const CallHandle& call);
  // The same, on behalf of the thread that caused the call.
  void note_wait_of_issuer(const CallHandle& call);
  // That wait has returned, or has thrown.
  void note_wait_over(const CallHandle& call, bool succeeded);
  void note_end(const CallHandle& call, bool succeeded);
  // Marks a running call as one whose end will not be seen after all.
  void stop_observing(const CallHandle& call);
  // `group "dp", call 3: barrier()`, or nothing if none of the group's calls has failed.
  std::string first_failed_call(const GroupHandle& group);

  // Call it once the record's file exists, or is known not to. It gets the earlier calls too.
  void start_recording(bool has_file, std::uint64_t world_id);
  // Tells the hooks to stop logging calls.
  void close() { is_closed_.store(true); }
  // The same after a failure of the watcher, which is printed. The rank then answers no questions.
  void give_up(const std::string& cause);
  bool has_given_up() const { return has_given_up_.load(); }
  bool is_closed() const { return is_closed_.load(std::memory_order_relaxed); }

  // The rest, in call_log_answers.cpp, is for those who compare the ranks.
  // A checksum of the calls whose ranks are all among these, which are sorted. The checksums of
  // those ranks add up to zero if they have all issued their part of each call, and agree on it.
  std::uint64_t checksum(std::span<const int> global_ranks);
  bool has_calls();
  RankProgress progress();
  std::map<ChannelKey, ChannelInfo> describe_channels(std::span<const ChannelKey> keys);
  SumsByChannel sums(std::span<const CallRange> ranges);
  CallList history(const CallRange& range);
  CallList open_calls();
  WaitingThreads waiting_threads();

 private:
  // These need the mutex.
  std::shared_ptr<LoggedChannel> channel_of(LoggedGroup& group, Signature signature);
  void give_number(const CallHandle& call);
  void mark_awaited(LoggedCall& call);
  void end(const CallHandle& call, CallState state);
  // The threads that wait for calls, and whether each is itself blocked and not only its stream.
  std::map<pthread_t, bool> waiters() const;
  RankProgress progress_locked(Clock::time_point now);

  ProcessStatus& status_;
  int global_rank_;
  std::string name_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> has_given_up_ = false;
  std::unique_ptr<CallRecorder> recorder_;

  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> incarnations_;  // By the hash of a group's id and ranks.
  std::map<ChannelKey, std::shared_ptr<LoggedChannel>> channels_;
  std::deque<GroupHandle> retired_;
  std::vector<CallHandle> announced_;
  // These are by the order of issue.
  std::map<std::uint64_t, CallHandle> running_;
  std::map<std::uint64_t, CallHandle> unobserved_;
  std::map<std::uint64_t, CallHandle> failed_;
  std::unordered_map<const void*, CallHandle> by_work_;
  bool has_forgotten_groups_ = false;
  std::uint64_t calls_ = 0;
  std::uint64_t version_ = 0;
  Clock::time_point last_end_;
};

}  // namespace stretto::detail::watch
