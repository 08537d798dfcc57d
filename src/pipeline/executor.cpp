#include "pipeline/executor.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "record/annotation.h"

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
  for (const Action& action : schedule.rows().at(rank)) turns_.push_back({action});
  const auto add = [&](const Action& action, Place giver, Place taker) {
    const bool forward = action.kind == Kind::kForward;
    const bool incoming = taker.rank == rank;
    const Place peer = incoming ? giver : taker;
    const int tag = 2 * (action.stage * microbatches_ + action.microbatch) + (forward ? 0 : 1);
    const int index = static_cast<int>(messages_.size());
    if (incoming) turns_[taker.index].takes = index;
    if (giver.rank == rank) turns_[giver.index].gives = index;
    messages_.push_back({giver.rank == taker.rank ? -1 : peer.rank, tag, incoming, forward,
                         peer.index, schedule[taker]});
  };
  for (const Place giver : in_order_of_time(schedule)) {
    const Place taker = schedule.taker_of(schedule[giver]);
    if (taker.rank >= 0 && (giver.rank == rank || taker.rank == rank)) {
      add(schedule[giver], giver, taker);
    }
  }
  std::erase_if(turns_, [](const Turn& turn) { return !computes(turn.action.kind); });
}

// The state of one run. A message between two stages of this rank has the peer -1.
class Executor::Step {
 public:
  Step(Executor& executor, Stages& stages, Wire& wire, bool forward_only)
      : executor_(executor),
        stages_(stages),
        wire_(wire),
        forward_only_(forward_only),
        slots_(executor.messages_.size()) {
    for (int index = 0; index < std::ssize(slots_); ++index) {
      if (is_remote(index)) links_[message(index).peer].due.push_back(index);
    }
    for (const Turn& turn : executor.turns_) {
      if (turn.takes >= 0 && is_remote(turn.takes)) wanted_.push_back(turn.takes);
    }
  }

  bool run() {
    int last_forwards = 0;
    std::map<int, int> backwards;
    for (const auto& [action, takes, gives] : executor_.turns_) {
      if (forward_only_ && action.kind != Kind::kForward) continue;
      post_early();
      const std::string label = name_of(action);
      const Annotated annotated({label});
      Parcel input = takes >= 0 ? take(takes) : nullptr;
      failed_ |= takes >= 0 && !input;
      const auto start = Clock::now();
      Parcel result = failed_ ? nullptr : stages_.compute(action, std::move(input));
      failed_ = !result;
      if (gives >= 0) give(gives, std::move(result));
      if (!failed_ && !forward_only_) note_time(action, Clock::now() - start);

      if (action.kind == Kind::kForward && action.stage == executor_.last_stage_ &&
          ++last_forwards == executor_.microbatches_) {
        stages_.after_forwards(failed_);
      }
      if (gives_weight_gradient(action.kind) &&
          ++backwards[action.stage] == executor_.microbatches_) {
        stages_.after_backwards(action.stage, failed_);
      }
    }
    for (auto& [peer, link] : links_) {
      for (auto& [index, transfer] : link.sends) wire_.finish_send(std::move(transfer));
    }
    return !failed_;
  }

 private:
  struct Slot {
    bool posted = false;
    bool arrived = false;
    Parcel parcel;  // The transfer, until it has arrived.
  };

  struct Link {
    std::deque<int> due;          // For in_order: the messages that are yet to be sent or received.
    std::map<int, Parcel> sends;  // Unfinished, by their taker's index.
  };

  const Message& message(int index) const { return executor_.messages_[index]; }
  bool is_remote(int index) const {
    return message(index).peer >= 0 && (message(index).forward || !forward_only_);
  }

  void post(int index) {
    if (std::exchange(slots_[index].posted, true)) return;
    const std::string label = name_of(message(index).taker);
    const Annotated annotated({label});
    slots_[index].parcel = wire_.start_receive(message(index).peer, message(index).tag);
  }

  void post_early() {
    if (executor_.in_order_) {
      for (const auto& [peer, link] : links_) {
        if (!link.due.empty() && message(link.due.front()).incoming) post(link.due.front());
      }
      return;
    }
    for (int i = 0; i < std::min<int>(kReceivesAhead, static_cast<int>(wanted_.size())); ++i) {
      post(wanted_[i]);
    }
  }

  void receive(int index) {
    if (std::exchange(slots_[index].arrived, true)) return;
    post(index);
    slots_[index].parcel = wire_.finish_receive(std::move(slots_[index].parcel));
    // The peer has got this far, so it has taken what its earlier actions needed.
    auto& sends = links_[message(index).peer].sends;
    while (!sends.empty() && sends.begin()->first <= message(index).peer_index) {
      wire_.finish_send(std::move(sends.extract(sends.begin()).mapped()));
    }
  }

  // Those before it that are outgoing have been sent, since the order is one of execution.
  void catch_up_with(int index) {
    if (!executor_.in_order_) return;
    for (auto& due = links_[message(index).peer].due; !due.empty() && due.front() <= index;) {
      if (message(due.front()).incoming) receive(due.front());
      due.pop_front();
    }
  }

  Parcel take(int index) {
    if (is_remote(index)) {
      catch_up_with(index);
      receive(index);
      wanted_.pop_front();
    }
    return std::move(slots_[index].parcel);
  }

  void give(int index, Parcel parcel) {
    if (!is_remote(index)) {
      slots_[index].parcel = std::move(parcel);
      return;
    }
    catch_up_with(index);
    const Message& out = message(index);
    links_[out.peer].sends[out.peer_index] = wire_.start_send(out.peer, out.tag, std::move(parcel));
  }

  void note_time(const Action& action, std::chrono::duration<double> time) {
    auto& times = executor_.seconds_[action.stage].at(static_cast<std::size_t>(action.kind));
    times.push_back(time.count());
    if (times.size() > kMaxTimings) times.pop_front();
  }

  Executor& executor_;
  Stages& stages_;
  Wire& wire_;
  bool forward_only_;
  bool failed_ = false;
  std::vector<Slot> slots_;  // By message.
  std::map<int, Link> links_;
  std::deque<int> wanted_;  // The messages from other ranks, in the order of their use.
};

bool Executor::run(Stages& stages, Wire& wire, bool forward_only) {
  return Step(*this, stages, wire, forward_only).run();
}

std::map<int, StageCost> Executor::measured() const {
  std::map<int, StageCost> costs;
  for (const auto& [stage, times] : seconds_) {
    const auto& [forward, input, weight, whole] = times;
    const double half = median_of(whole) / 2;
    costs[stage] = {median_of(forward), input.empty() ? half : median_of(input),
                    weight.empty() ? half : median_of(weight)};
  }
  return costs;
}

}  // namespace stretto::detail::pipeline
