#include "pipeline/executor.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <string>
#include <utility>

#include "base/clock.h"
#include "comm/process.h"
#include "record/annotation.h"
#include "record/format.h"

namespace stretto::detail::pipeline {
namespace {

constexpr int kReceivesAhead = 4;
constexpr std::size_t kMaxTimings = 64;

double median_of(const std::deque<double>& times) {
  if (times.empty()) return 0;
  std::vector<double> sorted(times.begin(), times.end());
  std::ranges::sort(sorted);
  return sorted[sorted.size() / 2];
}

}  // namespace

Executor::Executor(const Schedule& schedule, int rank, bool in_order)
    : last_stage_(schedule.stages() - 1),
      microbatches_(schedule.microbatches()),
      in_order_(in_order) {
  for (const Action& action : schedule.rows().at(rank)) ops_.push_back({action});
  const auto add = [&](const Action& action, Position sender, Position receiver) {
    const bool forward = action.kind == Kind::kForward;
    const bool incoming = receiver.rank == rank;
    const Position peer = incoming ? sender : receiver;
    const int tag = 2 * (action.stage * microbatches_ + action.microbatch) + (forward ? 0 : 1);
    const int index = static_cast<int>(messages_.size());
    if (incoming) ops_[receiver.index].input_message = index;
    if (sender.rank == rank) ops_[sender.index].output_message = index;
    messages_.push_back({sender.rank == receiver.rank ? -1 : peer.rank, tag, incoming, forward,
                         peer.index, schedule[receiver]});
  };
  for (const Position sender : computations_by_end_time(schedule)) {
    const Position receiver = schedule.receiver_of(schedule[sender]);
    if (receiver.rank >= 0 && (sender.rank == rank || receiver.rank == rank)) {
      add(schedule[sender], sender, receiver);
    }
  }
  std::erase_if(ops_, [](const ComputeOp& op) { return !is_compute(op.action.kind); });
}

// The state of one call of `run`.
class Executor::Step {
 public:
  Step(Executor& executor, StageRunner& stages, StageComm& comm, bool forward_only)
      : executor_(executor),
        runner_(stages),
        comm_(comm),
        forward_only_(forward_only),
        message_states_(executor.messages_.size()) {
    for (const ComputeOp& op : executor.ops_) {
      if (op.input_message >= 0 && is_remote(op.input_message))
        upcoming_receives_.push_back(op.input_message);
    }
  }

  bool run() {
    int last_forwards = 0;
    std::map<int, int> backwards;
    for (const auto& [action, input_message, output_message] : executor_.ops_) {
      if (forward_only_ && action.kind != Kind::kForward) continue;
      prepost_receives();
      const std::string label = name_of(action);
      const Annotated annotated({label});
      Payload input = input_message >= 0 ? take_input(input_message) : nullptr;
      failed_ |= input_message >= 0 && !input;
      const Duration start = time_on(CLOCK_MONOTONIC);
      Payload result = failed_ ? nullptr : runner_.compute(action, std::move(input));
      failed_ = !result;
      if (!failed_) record_span(label, start);
      if (output_message >= 0) send_output(output_message, std::move(result));
      if (!failed_ && !forward_only_ && !executor_.in_order_) {
        const std::chrono::duration<double> time = time_on(CLOCK_MONOTONIC) - start;
        executor_.note_time(action.stage, action.kind, time.count());
      }

      if (action.kind == Kind::kForward && action.stage == executor_.last_stage_) {
        ++last_forwards;
        if (last_forwards == executor_.microbatches_) runner_.after_forwards(failed_);
      }
      if (computes_weight_gradient(action.kind)) {
        const int done = ++backwards[action.stage];
        if (done == executor_.microbatches_) runner_.after_backwards(action.stage, failed_);
      }
    }
    for (auto& [peer, sends] : sends_) {
      for (auto& [index, transfer] : sends) comm_.finish_send(std::move(transfer));
    }
    return !failed_;
  }

 private:
  struct MessageState {
    bool posted = false;
    bool arrived = false;
    TransferHandle receive = nullptr;
    Payload payload = nullptr;
  };

  const Message& message(int index) const { return executor_.messages_[index]; }
  bool is_remote(int index) const {
    return message(index).peer >= 0 && (message(index).forward || !forward_only_);
  }

  void post(int index) {
    if (std::exchange(message_states_[index].posted, true)) return;
    const std::string label = name_of(message(index).receiver);
    const Annotated annotated({label});
    message_states_[index].receive = comm_.start_receive(message(index).peer, message(index).tag);
  }

  void prepost_receives() {
    if (executor_.in_order_) return;
    for (int i = 0; i < std::min<int>(kReceivesAhead, static_cast<int>(upcoming_receives_.size()));
         ++i) {
      post(upcoming_receives_[i]);
    }
  }

  void receive(int index) {
    if (std::exchange(message_states_[index].arrived, true)) return;
    post(index);
    message_states_[index].payload =
        comm_.finish_receive(std::move(message_states_[index].receive));
    // The peer has reached the action that sent this message, so it has received the inputs of all
    // its actions up to that one. Finishing those sends does not block, and frees their memory.
    auto& sends = sends_[message(index).peer];
    while (!sends.empty() && sends.begin()->first <= message(index).peer_index) {
      comm_.finish_send(std::move(sends.extract(sends.begin()).mapped()));
    }
  }

  // With `in_order`, receives all messages up to this one, from every peer. This rank has started
  // its earlier sends already, because the agreed order is a possible order of execution.
  //
  // This cannot deadlock, even if a send blocks until its receive is posted. Consider the first
  // message in the agreed order that has not finished. Until its two ranks start it, they wait only
  // for earlier messages, which have finished, so both do start it. A collective over replicas
  // is safe as long as every replica issues it at the same point among its transfers.
  void catch_up_with(int index) {
    if (!executor_.in_order_) return;
    for (; next_in_order_ <= index; ++next_in_order_) {
      if (is_remote(next_in_order_) && message(next_in_order_).incoming) receive(next_in_order_);
    }
  }

  Payload take_input(int index) {
    if (is_remote(index)) {
      catch_up_with(index);
      receive(index);
      upcoming_receives_.pop_front();
    }
    return std::move(message_states_[index].payload);
  }

  void send_output(int index, Payload payload) {
    if (!is_remote(index)) {
      message_states_[index].payload = std::move(payload);
      return;
    }
    catch_up_with(index);
    const Message& out = message(index);
    sends_[out.peer][out.peer_index] = comm_.start_send(out.peer, out.tag, std::move(payload));
  }

  Executor& executor_;
  StageRunner& runner_;
  StageComm& comm_;
  bool forward_only_;
  bool failed_ = false;
  std::vector<MessageState> message_states_;  // Indexed like the executor's messages.
  // The sends in flight, by peer and by the index of the receiving action in that peer's row.
  std::map<int, std::map<int, TransferHandle>> sends_;
  int next_in_order_ = 0;  // With `in_order`, the first message that has not been started.
  std::deque<int> upcoming_receives_;  // The messages from other ranks, in the order of their use.
};

bool Executor::run(StageRunner& stages, StageComm& comm, bool forward_only) {
  const Duration start = time_on(CLOCK_MONOTONIC);
  const bool has_succeeded = Step(*this, stages, comm, forward_only).run();
  record_span(record::Span::kStep, start);
  return has_succeeded;
}

void Executor::note_time(int stage, Kind kind, double seconds) {
  auto& times = seconds_[stage].at(static_cast<std::size_t>(kind));
  times.push_back(seconds);
  if (times.size() > kMaxTimings) times.pop_front();
}

std::map<int, StageCost> Executor::measured() const {
  std::map<int, StageCost> costs;
  for (const auto& [stage, times] : seconds_) {
    const auto& [forward, input, weight, backward] = times;
    const double half = median_of(backward) / 2;
    costs[stage] = {median_of(forward), input.empty() ? half : median_of(input),
                    weight.empty() ? half : median_of(weight)};
  }
  return costs;
}

}  // namespace stretto::detail::pipeline
