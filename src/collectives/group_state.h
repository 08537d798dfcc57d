#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collectives/group_block.h"
#include "collectives/shm_bootstrap.h"
#include "kernels/parallel.h"
#include "sched/runtime.h"

namespace stretto::detail {

// The ranks of a group on one host, what they have agreed on, and whether the group has failed.
//
// A rank that fails the group publishes the cause, then raises the alarm in every rank's block,
// its own too, so that one load at the start of a call is the whole check. The first cause stays.
// A rank's memory is freed only when every peer has released it or is dead, so a slow peer can
// finish reading what a rank that has left had posted.
class GroupState {
 public:
  GroupState(const Setup& setup, const Settings& settings);
  ~GroupState();
  GroupState(const GroupState&) = delete;
  GroupState& operator=(const GroupState&) = delete;

  Runtime& runtime() const { return runtime_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  const Member& operator[](int rank) const { return met_.members[rank]; }
  GroupBlock& own() const { return own_; }
  const Tuning& tuning() const { return tuning_; }
  const ParallelKernels& kernels() const { return kernels_; }
  bool loose_dtypes() const { return loose_dtypes_; }
  void loosen_dtypes() { loose_dtypes_ = true; }
  Record& record() { return unread_ ? unread_->record : runtime_.record(); }

  // Memory that lasts as long as any peer may use it.
  Offset allocate(std::size_t bytes, std::size_t committed_bytes);

  // Messages use global ranks, because launchers and logs do.
  int global(int rank) const { return rank < 0 ? rank : global_ranks_[rank]; }
  std::vector<int> global(std::vector<int> ranks) const;
  const std::vector<int>& global_ranks() const { return global_ranks_; }
  Signature global(Signature signature) const {
    signature.root = global(signature.root);
    return signature;
  }
  const std::string& name() const { return name_; }
  void rename(const std::string& name) { name_ = name; }

  Duration timeout() const { return timeout_override_.value_or(timeout_.load()); }
  void set_timeout(Duration timeout) { timeout_.store(timeout); }

  // This rank knows of a failure, or has been told of one.
  bool error_pending() const { return own_.alarm.load(std::memory_order_acquire) != 0; }
  // This rank has accepted it.
  bool failed() const { return own_.ended.load(std::memory_order_acquire); }
  // The cause behind the alarm, without accepting it.
  std::optional<Error> alarm();
  // Throws the first cause if the alarm is up.
  void check() {
    if (error_pending()) throw_first_cause();
  }
  // Fails the group on all ranks unless it has failed already, and returns the first cause.
  Error fail(const Error& cause);
  // Raises the alarm here, for a failure on another host.
  void alert(const Error& cause);

  // Refuses further calls here, without troubling the peers.
  void close();

  // What a rank that has failed published.
  std::optional<Error> cause_at(int rank) const;
  // It has left the group or the host, so it will post nothing more.
  bool gone(int rank) const {
    const Member& member = met_.members[rank];
    return member.block->ended.load() || member.process->exit_state() != ExitState::kRunning;
  }

  // How a rank that is gone went. One that closed the group first counts as alive, whatever became
  // of it afterwards, unless it exited on an error.
  ExitState end_of(int rank) const {
    const ExitState exit_state = met_.members[rank].process->exit_state();
    return exit_state == ExitState::kKilled && met_.members[rank].block->ended.load()
               ? ExitState::kRunning
               : exit_state;
  }

 private:
  struct UnreadRecord {
    SharedRecord shared;
    Record record{shared};
  };

  [[noreturn]] void throw_first_cause();
  void end(const Error& cause);

  Runtime& runtime_;
  int rank_;
  int size_;
  PeerBlocks met_;
  GroupBlock& own_;
  Tuning tuning_;
  ParallelKernels kernels_;
  bool loose_dtypes_ = false;
  std::vector<int> global_ranks_;
  std::string name_;
  std::optional<Duration> timeout_override_;
  std::atomic<Duration> timeout_;

  std::mutex mutex_;
  std::optional<Error> first_cause_;
  std::optional<Error> remote_cause_;
  std::unique_ptr<UnreadRecord> unread_;
  std::vector<Range> ranges_;
};

}  // namespace stretto::detail
