#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"
#include "bootstrap/group_spec.h"
#include "call/call.h"
#include "call/streams.h"
#include "group/failure.h"
#include "sched/exit_hook.h"
#include "sched/task.h"
#include "stretto/store.h"

namespace stretto::detail {

class Channel;
class GroupState;
class Matcher;
class Recorder;
struct GroupParts;
struct Job;

// One rank's end of a group, on any layout of hosts. It chooses the state machine for each call,
// and runs it on the calling thread's stream. Any thread may call it.
class STRETTO_API Communicator final : public ExitHook {
 public:
  // These block until all ranks have met. bootstrap/bootstrap.h describes their arguments.
  static std::shared_ptr<Communicator> join(GroupSpec spec, Store& store,
                                            const Connect& connect = {},
                                            const std::vector<const Communicator*>& related = {});
  static std::shared_ptr<Communicator> join(GroupSpec spec, const AllGather& all_gather,
                                            const Connect& connect);
  std::shared_ptr<Communicator> subgroup(const std::vector<int>& ranks, GroupOptions options,
                                         bool takes_cuda = false) const;
  // See bootstrap_survivors. When it returns, no call of this group touches a buffer any more.
  std::shared_ptr<Communicator> shrink();
  // The group of the other ranks, for a program that knows which group ranks to leave out.
  std::shared_ptr<Communicator> without(const std::vector<int>& excluded) const;

  ~Communicator() override;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::vector<int>& global_ranks() const;
  // See GroupState::id.
  std::uint64_t id() const;
  // The options that the group was made with.
  const GroupOptions& options() const;
  // The group's name in messages, such as `dp`, and its label, such as `group "dp"`.
  const std::string& name() const;
  std::string label() const;
  bool spans_hosts() const { return spans_hosts_; }
  // Whether every rank joined with GroupSpec::takes_cuda. Ranks may differ in whether they see a
  // GPU.
  bool all_ranks_take_cuda() const;
  Runtime& runtime() const { return runtime_; }
  // Whether STRETTO_TRACE is on, so that its calls' Annotations are read.
  bool recorded() const { return recorder_ != nullptr; }
  GroupState& state() const;
  // The processes of this group, or of the one that it descends from.
  const Job& job() const { return *job_; }
  // The channel of the calling thread's stream. Only for benchmarks and tests, and while no call
  // runs.
  const Channel& current_channel() { return channel_of(current_stream()); }

  // Validates the call and blocks until it is done. Returns the sender of a receive.
  int run(const Call& call);
  // The calls must be valid. A send or a receive is a sequence of exactly one.
  std::shared_ptr<Task> submit(TaskKind kind, std::unique_ptr<CallSequence> calls);

  // These two fail the group on all ranks. `at_fault` are global ranks, of which those outside the
  // group are left out, and `text` is the whole message.
  void abort();
  void fail(ErrorKind kind, const std::vector<int>& at_fault, const std::string& text);
  // Publishes why a call has been refused, so that a peer which waits for this rank in vain can
  // quote the reason.
  void note_refusal(const std::string& reason) const;
  // Why the group refuses calls, if it does.
  std::optional<Failure> failure() const;

  // Waits for the collectives in flight, which late peers may still need, and ignores their errors.
  // Inside a signal handler it does nothing, since that has interrupted a wait which may never end.
  void flush();
  // Leaves the group: gives work in flight `grace` to move, then cancels it. It waits for no idle
  // peer, and may be repeated. The destructor does it too.
  void close(Duration grace);

  Duration timeout() const;
  void set_timeout(Duration timeout);
  // Changes the name in messages. Only before the first call.
  void rename(const std::string& name);

  void on_exit(ExitStage stage, ExitState state) override;

 private:
  Communicator(GroupParts parts, std::shared_ptr<const Job> job);
  static std::shared_ptr<Communicator> make(GroupParts parts, std::shared_ptr<const Job> job = {});
  std::shared_ptr<Communicator> make_successor(GroupParts parts) const;

  int run_recorded(const Call& call);
  int run_valid(const Call& call);
  int run_across_hosts(Channel& channel, const Call& call);
  int run_transfer(const Call& call, StreamId stream);
  int run_as_task(const Call& call);
  template <class RunEagerly>
  void run_on_stack(StateMachine& machine, const std::shared_ptr<TaskQueue>& queue,
                    RunEagerly run_eagerly);
  std::shared_ptr<Task> submit_unrecorded(TaskKind kind, std::unique_ptr<CallSequence> calls);
  Channel& channel_of(StreamId stream);

  std::unique_ptr<GroupParts> parts_;
  Runtime& runtime_;
  int rank_;
  int size_;
  bool spans_hosts_;
  bool needs_engine_threads_;
  Channel& default_channel_;  // For calls without a stream.
  std::unique_ptr<Matcher> matcher_;
  std::unique_ptr<Recorder> recorder_;  // Null unless STRETTO_TRACE is on.
  std::shared_ptr<const Job> job_;
  std::atomic_flag is_shrinking_;
};

}  // namespace stretto::detail
