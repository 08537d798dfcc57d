#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/settings.h"
#include "call/call.h"
#include "call/streams.h"
#include "group/failure.h"
#include "group/peer_monitor.h"
#include "group/topology.h"
#include "record/format.h"

namespace stretto::detail {

// What one rank knows of its group, whatever carries the bytes: the ranks, the name, the topology,
// the timeout, and whether the group has failed.
//
// A failure reaches a rank in two steps. First the error flag is set, by a peer on this host, by
// the network's thread, or by the rank itself, so one load at the start of a call is the whole
// check. The failure is pending then, and a receive can still take what a lost rank had sent. Then
// a call accepts the failure through `fail`, which announces it to all peers before any buffer is
// given back to the program. The first failure stays.
class GroupState {
 public:
  GroupState(int rank, std::vector<int> global_ranks, GroupOptions options,
             const Settings& settings);
  GroupState(const GroupState&) = delete;
  GroupState& operator=(const GroupState&) = delete;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(global_ranks_.size()); }
  const GroupOptions& options() const { return options_; }
  // The same on all ranks. Its upper half is the second, since 1970, in which the group was made.
  std::uint64_t id() const { return id_; }
  // Whether any rank has set STRETTO_LOOSE_DTYPES.
  bool loose_dtypes() const { return loose_dtypes_; }

  const Topology& topology() const { return topology_; }
  bool spans_hosts() const { return topology_.hosts() > 1; }
  int host() const { return topology_.host_of(rank_); }
  bool is_local(int rank) const { return topology_.host_of(rank) == host(); }
  const std::vector<int>& local_ranks() const { return topology_.members(host()); }

  Duration timeout() const { return timeout_override_.value_or(timeout_.load()); }
  void set_timeout(Duration timeout) { timeout_.store(timeout); }

  // Messages use global ranks, because launchers and logs do.
  const std::vector<int>& global_ranks() const { return global_ranks_; }
  int global(int rank) const { return rank == kAnySource ? rank : global_ranks_[rank]; }
  std::vector<int> global(std::vector<int> ranks) const;
  // The group ranks of those global ranks that are in the group.
  std::vector<int> in_group(const std::vector<int>& global_ranks) const;
  Signature global(Signature signature) const {
    signature.root = global(signature.root);
    return signature;
  }

  const std::string& name() const { return name_; }
  // Only before the first call.
  void rename(const std::string& name) { name_ = name; }
  // `group "dp"`, or `group "dp", stream "tables"`.
  std::string label(StreamId stream = nullptr) const;
  // The shorter form of that for the record.
  record::Label record_label(StreamId stream = nullptr) const;
  // `all_reduce(float32[300], sum)`, with global ranks.
  std::string describe(const Call& call) const;
  // `host "a" (ranks 0-1)`.
  std::string describe_host(int host) const;

  bool error_pending() const { return error_flag_->load(std::memory_order_acquire) != 0; }
  // Whether this rank has accepted a failure, or has closed the group.
  bool has_ended() const { return ended_.load(std::memory_order_acquire); }
  // The accepted or pending failure. This does not accept it.
  std::optional<Failure> peek_failure();
  // Accepts a pending failure, and throws it.
  void throw_if_error() {
    if (error_pending()) throw_first_failure();
  }
  // Fails the group on all ranks, unless there has been an earlier failure. Returns the first.
  Error fail(Failure failure);
  // Makes a failure pending that a peer has announced through the network or the store.
  void set_remote_failure(Failure failure);
  // Refuses further calls on this rank. The peers fail only if they need it.
  void close();
  bool is_closed() const { return closed_.load(); }

  // These ask each PeerMonitor in turn, until one has an answer.
  PeerState state_of(int rank) const;
  std::optional<Failure> failure_of(int rank) const;
  std::future<PeerStatus> ask(int rank, std::string_view stream) const;
  PeerProcess process_of(int rank) const;
  std::optional<Error> reason_to_give_up() const;

  // The rest is for the bootstrap, which calls it while no task of the group runs. Until then, all
  // ranks count as being on one host.
  bool is_set_up() const { return is_set_up_; }
  void set_topology(Topology topology) { topology_ = std::move(topology); }
  void add_monitor(PeerMonitor& monitor) { monitors_.push_back(&monitor); }
  void remove_monitor(PeerMonitor& monitor) { std::erase(monitors_, &monitor); }
  // Moves the error flag into shared memory. A rank on this host sets it to its own rank plus one,
  // which tells whose failure to read.
  void share_error_flag(std::atomic<int>& flag) { error_flag_ = &flag; }
  void finish_set_up(std::uint64_t id, bool loose_dtypes);

 private:
  [[noreturn]] void throw_first_failure();
  // These need the mutex.
  std::optional<Failure> first_failure();
  void end(Failure failure);
  void accept(const Failure& failure);

  int rank_;
  std::vector<int> global_ranks_;
  std::atomic<int>* error_flag_ = &private_error_flag_;
  std::atomic<bool> ended_ = false;
  bool loose_dtypes_ = false;
  bool is_set_up_ = false;
  std::uint64_t id_ = 0;
  GroupOptions options_;
  std::string name_;
  Topology topology_;
  std::optional<Duration> timeout_override_;
  std::atomic<Duration> timeout_;
  std::vector<PeerMonitor*> monitors_;

  std::mutex mutex_;
  std::atomic<int> private_error_flag_ = 0;
  std::optional<Failure> accepted_;
  std::optional<Failure> remote_;
  std::atomic<bool> closed_ = false;
};

}  // namespace stretto::detail
