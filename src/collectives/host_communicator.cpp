#include "collectives/host_communicator.h"

#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "collectives/collective.h"
#include "collectives/send_recv.h"

namespace stretto::detail {

std::shared_ptr<HostCommunicator> HostCommunicator::join(const Setup& setup) {
  return setup.runtime->owning(new HostCommunicator(setup));
}

HostCommunicator::HostCommunicator(const Setup& setup)
    : Communicator(setup.rank, setup.size),
      runtime_(*setup.runtime),
      members_(setup, Settings::read()),
      main_(members_, nullptr, std::make_shared<TaskQueue>()),
      matcher_(members_),
      options_(setup.options) {}

HostCommunicator::~HostCommunicator() { close(kClosingGrace); }

Channel& HostCommunicator::channel_of(StreamId stream) {
  if (stream == nullptr) return main_;
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Channel>& channel = streams_[stream];
  if (channel) return *channel;
  try {
    channel = std::make_unique<Channel>(members_, stream, runtime_.queue_of(stream));
  } catch (const Error& error) {
    throw members_.fail(Error(error.kind(), cat(main_.name(), ": rank ", members_.global(rank()),
                                                " gave up: ", error.what())));
  }
  return *channel;
}

int HostCommunicator::run(const Call& call) {
  runtime_.check_not_forked();
  validate(call, size());
  runtime_.scheduler().free_deferred();
  const StreamId stream = thread_stream;
  if (is_transfer(call.signature.op)) return run_transfer(call, stream);
  Channel& channel = stream == nullptr ? main_ : channel_of(stream);
  TaskQueue& queue = *channel.queue();
  if (!queue.try_enter()) return run_queued(TaskKind::kCollective, call);
  Reached reached = Reached::kNothing;
  try {
    reached = try_one_round(channel, call);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): out of memory, which comes up again.
  }
  if (reached == Reached::kEnd) {
    runtime_.scheduler().leave(queue);
  } else {
    Collective collective(channel, call);
    finish(collective, channel.queue(), [&] { return collective.run_eagerly(reached); });
  }
  return -1;
}

int HostCommunicator::run_transfer(const Call& call, StreamId stream) {
  if (stream != nullptr && !runtime_.queue_of(stream)->idle()) {
    return run_queued(TaskKind::kTransfer, call);
  }
  if (matcher_.try_at_once(call)) return call.signature.op == Op::kRecv ? call.signature.root : -1;
  SendRecv transfer(matcher_, call);
  finish(transfer, nullptr, [&] { return transfer.run_eagerly(); });
  return transfer.source();
}

// A blocking call that has to wait becomes a task, so that it goes on while this thread sleeps or
// runs a signal handler.
template <class Eager>
void HostCommunicator::finish(StateMachine& state_machine, const std::shared_ptr<TaskQueue>& queue,
                              Eager eager) {
  Scheduler& scheduler = runtime_.scheduler();
  std::shared_ptr<Task> task;
  try {
    if (!eager()) task = scheduler.adopt(state_machine, queue, this);
  } catch (const std::exception&) {
    Error error = state_machine.give_up(as_error(std::current_exception()));
    if (queue) scheduler.leave(*queue);
    throw Error(error);
  }
  if (task) return task->wait();
  if (queue) scheduler.leave(*queue);
}

int HostCommunicator::run_queued(TaskKind kind, const Call& call) {
  const auto task = submit(kind, std::make_unique<SingleCall>(call, size(), nullptr));
  task->wait();
  return task->source();
}

std::shared_ptr<Task> HostCommunicator::submit(TaskKind kind,
                                               std::unique_ptr<CallSequence> call_sequence) {
  runtime_.check_not_forked();
  if (members_.failed()) members_.check();
  Submission submission = {.kind = kind, .stream = current_stream(), .owner = this};
  if (kind == TaskKind::kTransfer) {
    if (submission.stream != nullptr) submission.queue = runtime_.queue_of(submission.stream);
    submission.state_machine = std::make_unique<SendRecv>(matcher_, *call_sequence);
  } else {
    members_.check();
    Channel& channel = channel_of(submission.stream);
    submission.queue = channel.queue();
    submission.state_machine = std::make_unique<Collective>(channel, *call_sequence);
  }
  submission.call_sequence = std::move(call_sequence);
  auto task = runtime_.scheduler().submit(std::move(submission));
  // If the group failed since the check above, the scheduler may have missed this task.
  if (members_.failed()) runtime_.scheduler().on_failure();
  return task;
}

void HostCommunicator::abort() {
  if (runtime_.in_forked_child()) return;
  members_.fail(members_.alarm().value_or(Error(
      ErrorKind::kAborted, cat(main_.name(), " was aborted by rank ", members_.global(rank())))));
}

void HostCommunicator::fail(ErrorKind kind, const std::string& cause) {
  members_.fail(members_.alarm().value_or(Error(kind, cat(main_.name(), ": ", cause))));
}

void HostCommunicator::flush() {
  if (!runtime_.in_forked_child()) runtime_.scheduler().flush(this);
}

void HostCommunicator::close(Duration grace) {
  if (runtime_.in_forked_child()) return;
  runtime_.scheduler().drain(this, grace);
  members_.close();
  runtime_.scheduler().drain(this, kForever);
  runtime_.scheduler().free_deferred();
}

std::optional<Error> HostCommunicator::failure() {
  return runtime_.in_forked_child() ? std::nullopt : members_.alarm();
}

void HostCommunicator::rename(const std::string& name) {
  members_.rename(name);
  main_.relabel();
  matcher_.relabel();
}

Setup HostCommunicator::subgroup(const std::vector<int>& ranks) const {
  Setup whole = {.runtime = &runtime_,
                 .rank = rank(),
                 .size = size(),
                 .options = options_,
                 .global_ranks = members_.global_ranks()};
  for (int member = 0; member < size(); ++member) whole.known.push_back(members_[member].process);
  return part_of(whole, ranks);
}

}  // namespace stretto::detail
