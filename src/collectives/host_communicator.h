#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "collectives/channel.h"
#include "collectives/group_state.h"
#include "collectives/matcher.h"
#include "sched/communicator.h"

namespace stretto::detail {

// The Communicator of ranks that share one host.
class HostCommunicator final : public Communicator {
 public:
  // Blocks until all ranks have met. Throws SeveralHosts if they cannot, for that reason.
  static std::shared_ptr<HostCommunicator> join(const Setup& setup);
  ~HostCommunicator() override;

  int run(const Call& call) override;
  std::shared_ptr<Task> submit(TaskKind kind, std::unique_ptr<CallSequence> call_sequence) override;
  void abort() override;
  void fail(ErrorKind kind, const std::string& cause) override;
  void flush() override;
  void close(Duration grace) override;
  std::optional<Error> failure() override;
  Duration timeout() const override { return members_.timeout(); }
  void set_timeout(Duration timeout) override { members_.set_timeout(timeout); }
  void rename(const std::string& name) override;
  Setup subgroup(const std::vector<int>& ranks) const override;
  std::uint64_t id() const override { return members_[0].block->id; }

  // Of the calls without a stream. None may be running.
  WorkCounters counters() const { return main_.counters; }

  // For a group across hosts, of which this is a part.
  GroupState& members() { return members_; }
  Matcher& matcher() { return matcher_; }
  Channel& channel_of(StreamId stream);

 private:
  explicit HostCommunicator(const Setup& setup);

  int run_queued(TaskKind kind, const Call& call);
  int run_transfer(const Call& call, StreamId stream);
  template <class Eager>
  void finish(StateMachine& state_machine, const std::shared_ptr<TaskQueue>& queue, Eager eager);

  Runtime& runtime_;
  GroupState members_;
  Channel main_;
  Matcher matcher_;
  GroupOptions options_;
  std::mutex mutex_;
  std::map<StreamId, std::unique_ptr<Channel>> streams_;
};

}  // namespace stretto::detail
