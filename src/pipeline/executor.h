#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "pipeline/schedule.h"
#include "pipeline/simulate.h"

namespace stretto::detail::pipeline {

// What one stage hands to another, or a transfer under way. The executor never looks inside.
using Payload = std::shared_ptr<void>;

// The work of this rank's stages. A callback reports a failure by its result; an exception ends the
// step at once, and leaves the other ranks waiting.
class STRETTO_API StageRunner {
 public:
  virtual ~StageRunner() = default;

  // `input` is null for a W, for the first stage's F and for the last one's I or B. A null result
  // is a failure.
  virtual Payload compute(const Action& action, Payload input) = 0;
  // Once, after the last stage's last forward, and before it sends its last gradient.
  virtual void after_forwards(bool failed) = 0;
  // Once for each stage, after its last backward.
  virtual void after_backwards(int stage, bool failed) = 0;
};

// Carries parcels between ranks. Each tag is used once in a step.
class STRETTO_API StageComm {
 public:
  virtual ~StageComm() = default;

  // Neither of these waits. A null parcel passes a failure on.
  virtual Payload start_send(int peer, int tag, Payload payload) = 0;
  virtual Payload start_receive(int peer, int tag) = 0;
  virtual void finish_send(Payload transfer) = 0;
  virtual Payload finish_receive(Payload transfer) = 0;
};

// Runs one rank's row of a schedule.
//
// After a failure a rank computes nothing more, but still makes every transfer and reduction, and
// passes the failure on in place of each result. So no rank is left waiting, on any backend, and
// the groups stay usable.
class STRETTO_API Executor {
 public:
  // `in_order` is for a wire that ignores tags and runs the transfers between two ranks one at a
  // time, as NCCL does. Both ends then keep to one order, in which each send could have been made
  // before any later one.
  Executor(const Schedule& schedule, int rank, bool in_order);

  // False if a stage failed here, or if word of a failure arrived.
  bool run(StageRunner& stages, StageComm& comm, bool forward_only);

  // The medians over the latest timings, for this rank's stages. A whole backward counts half
  // as I and half as W, unless split ones were timed too.
  std::map<int, StageCost> measured() const;

 private:
  class Step;

  struct Message {
    int peer = 0;
    int tag = 0;
    bool incoming = false;
    bool forward = false;
    int peer_index = 0;  // Of the action at its other end, in the peer's row.
    Action receiver;
  };

  struct ComputeOp {
    Action action;
    // Indices of messages, or -1.
    int input_message = -1;
    int output_message = -1;
  };

  int last_stage_;
  int microbatches_;
  bool in_order_;
  std::vector<ComputeOp> ops_;
  std::vector<Message> messages_;  // In the order that all ranks agree on.
  std::map<int, std::array<std::deque<double>, 4>> seconds_;  // By stage and kind.
};

}  // namespace stretto::detail::pipeline
