// How the Communicator runs calls. A small blocking collective on one host goes straight from `run`
// to try_one_round, on the caller's thread.

#include <utility>

#include "base/errors.h"
#include "bootstrap/bootstrap.h"
#include "coll/hier/hierarchical_collective.h"
#include "coll/shm/collective.h"
#include "comm/communicator.h"
#include "comm/recorder.h"
#include "p2p/send_recv.h"

namespace stretto::detail {
namespace {

// How often a blocking call across hosts polls in vain before it becomes a task. Under UCX over
// TCP, each poll is one system call.
constexpr int kPollsBeforeTask = 64;

// The sequence of a blocking call, whose caller keeps the Call alive.
class BorrowedCall final : public CallSequence {
 public:
  explicit BorrowedCall(const Call& call) : call_(&call) { site = call.site; }
  const Call* next() override { return std::exchange(call_, nullptr); }

 private:
  const Call* call_;
};

}  // namespace

int Communicator::run(const Call& call) {
  runtime_.check_not_forked();
  validate(call, size_);
  runtime_.status().publish_site(call.site);
  if (recorder_) [[unlikely]] {
    return run_recorded(call);
  }
  return run_valid(call);
}

[[gnu::noinline]] int Communicator::run_recorded(const Call& call) {
  return recorder_->record_blocking(call, [&] { return run_valid(call); });
}

// A stack frame of its own would add some percent to an 8-byte all-reduce.
[[gnu::always_inline]] inline int Communicator::run_valid(const Call& call) {
  runtime_.scheduler().free_deferred();
  const StreamId stream = thread_stream;
  if (is_transfer(call.signature.op)) return run_transfer(call, stream);
  Channel& channel = stream == nullptr ? default_channel_ : channel_of(stream);
  TaskQueue& queue = *channel.queue();
  if (!queue.try_enter()) return run_as_task(call);
  if (spans_hosts_) return run_across_hosts(channel, call);
  Reached reached = Reached::kNothing;
  try {
    reached = try_one_round(channel, call);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // It is out of memory, which the Collective below will find again and report.
  }
  if (reached == Reached::kEnd) {
    runtime_.scheduler().leave(queue);
  } else {
    Collective collective(channel, call);
    run_on_stack(collective, channel.queue(), [&] { return collective.run_eagerly(reached); });
  }
  return -1;
}

// The caller holds the channel's queue.
[[gnu::noinline]] int Communicator::run_across_hosts(Channel& channel, const Call& call) {
  BorrowedCall calls(call);
  HierarchicalCollective collective(channel, *parts_->net, calls);
  run_on_stack(collective, channel.queue(), [&] {
    // A peer's small message is often only microseconds away, which is less than a task costs.
    const bool spins =
        !needs_engine_threads_ && runtime_.oversubscription() == Oversubscription::kNone;
    for (int polls = spins ? kPollsBeforeTask : 1; polls > 0;) {
      const Progress progress = collective.advance();
      if (progress == Progress::kDone) return true;
      if (progress == Progress::kBlocked) --polls;
    }
    return false;
  });
  return -1;
}

int Communicator::run_transfer(const Call& call, StreamId stream) {
  if (stream != nullptr && !runtime_.queue_of(stream)->idle()) return run_as_task(call);
  if (matcher_->try_at_once(call)) return call.signature.op == Op::kRecv ? call.signature.root : -1;
  SendRecv transfer(*matcher_, call);
  run_on_stack(transfer, nullptr, [&] { return transfer.run_eagerly(); });
  return transfer.source();
}

// Runs a blocking call whose state machine is on the caller's stack, and which holds `queue` if
// that is not null. If the call has to wait it becomes a task, so that it goes on while this thread
// sleeps or runs a signal handler.
template <class RunEagerly>
void Communicator::run_on_stack(StateMachine& machine, const std::shared_ptr<TaskQueue>& queue,
                                RunEagerly run_eagerly) {
  Scheduler& scheduler = runtime_.scheduler();
  std::shared_ptr<Task> task;
  try {
    if (!run_eagerly()) task = scheduler.adopt(machine, queue, this, needs_engine_threads_);
  } catch (const std::exception&) {
    const Error error = machine.give_up(as_error(std::current_exception()));
    if (queue) scheduler.leave(*queue);
    throw Error(error);
  }
  if (task) return task->wait();
  if (queue) scheduler.leave(*queue);
}

int Communicator::run_as_task(const Call& call) {
  const auto task = submit_unrecorded(kind_of(call.signature.op),
                                      std::make_unique<SingleCall>(call, size_, nullptr));
  task->wait();
  return task->source();
}

std::shared_ptr<Task> Communicator::submit(TaskKind kind, std::unique_ptr<CallSequence> calls) {
  runtime_.check_not_forked();
  if (calls->site.index() == 0) calls->site = runtime_.hooks().current_site();
  runtime_.status().publish_site(calls->site);
  if (!recorder_) return submit_unrecorded(kind, std::move(calls));
  return recorder_->record_asynchronous(std::move(calls),
                                        [&](std::unique_ptr<CallSequence> recorded) {
                                          return submit_unrecorded(kind, std::move(recorded));
                                        });
}

std::shared_ptr<Task> Communicator::submit_unrecorded(TaskKind kind,
                                                      std::unique_ptr<CallSequence> calls) {
  GroupState& group = *parts_->state;
  // While a failure is only pending, a receive may still take what a lost rank had sent.
  if (kind == TaskKind::kCollective || group.has_ended()) group.throw_if_error();
  const StreamId stream = thread_stream;
  Submission submission = {
      .kind = kind, .stream = stream, .owner = this, .needs_engine_threads = needs_engine_threads_};
  if (kind == TaskKind::kTransfer) {
    if (stream != nullptr) submission.queue = runtime_.queue_of(stream);
    submission.state_machine = std::make_unique<SendRecv>(*matcher_, *calls);
  } else {
    Channel& channel = stream == nullptr ? default_channel_ : channel_of(stream);
    submission.queue = channel.queue();
    if (spans_hosts_) {
      submission.state_machine =
          std::make_unique<HierarchicalCollective>(channel, *parts_->net, *calls);
    } else {
      submission.state_machine = std::make_unique<Collective>(channel, *calls);
    }
  }
  submission.call_sequence = std::move(calls);
  auto task = runtime_.scheduler().submit(std::move(submission));
  // If the group failed since the check above, the scheduler may have missed this task.
  if (group.has_ended()) runtime_.scheduler().on_failure();
  return task;
}

Channel& Communicator::channel_of(StreamId stream) {
  try {
    return parts_->shm->channel_of(stream);
  } catch (const Error& error) {
    GroupState& group = *parts_->state;
    throw Supervisor(group).give_up({.where = group.label()}, error);
  }
}

}  // namespace stretto::detail
