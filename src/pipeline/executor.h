#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "pipeline/schedule.h"
#include "pipeline/simulate.h"
#include "stretto/export.h"

namespace stretto::detail::pipeline {

// The activations or gradients that one stage hands to another. The executor never looks inside.
using Payload = std::shared_ptr<void>;
// Stands for a send or a receive that has been started, as an MPI_Request does.
using TransferHandle = std::shared_ptr<void>;

// Computes this rank's stages. A callback reports a failure through its result. An exception ends
// the step at once, and leaves the other ranks waiting.
class STRETTO_API StageRunner {
 public:
  virtual ~StageRunner() = default;

  // `input` is null for a W, for the first stage's F and for the last stage's I or B. Return null
  // to report a failure.
  virtual Payload compute(const Action& action, Payload input) = 0;
  // Called once, after the last stage's last forward and before that stage sends its last gradient.
  virtual void after_forwards(bool failed) = 0;
  // Called once for each stage, after that stage's last backward.
  virtual void after_backwards(int stage, bool failed) = 0;
};

// Carries payloads between ranks. Each tag is used once in a step.
class STRETTO_API StageComm {
 public:
  virtual ~StageComm() = default;

  // The two start functions may wait for the peer only if the executor is `in_order`. A null
  // payload tells the peer that the step has failed.
  virtual TransferHandle start_send(int peer, int tag, Payload payload) = 0;
  virtual TransferHandle start_receive(int peer, int tag) = 0;
  virtual void finish_send(TransferHandle transfer) = 0;
  virtual Payload finish_receive(TransferHandle transfer) = 0;
};

// Runs one rank's row of a schedule.
//
// After a failure a rank computes nothing more, but still makes every transfer and reduction, and
// passes the failure on in place of each result. So no rank is left waiting, on any backend, and
// the groups stay usable.
class STRETTO_API Executor {
 public:
  // Set `in_order` for a backend that ignores tags and runs the transfers between two ranks one at
  // a time, as NCCL does. All ranks then issue their transfers in one agreed order, and none
  // computes while it has a receive posted. On a GPU that receive is a running kernel, which would
  // block a stage that waits for the whole device, as the first launch of any kernel may.
  Executor(const Schedule& schedule, int rank, bool in_order);

  // Runs one step. Returns false if a stage failed here, or if a peer passed a failure on.
  bool run(StageRunner& stages, StageComm& comm, bool forward_only);

  // Records how long an action took. With `in_order` the stages only launch their work on a device,
  // so the executor cannot time them, and the caller must report the device's times here.
  void note_time(int stage, Kind kind, double seconds);
  // Returns the median of the latest timings, in seconds, for each of this rank's stages. A whole
  // backward counts half as I and half as W, unless split backwards were timed too.
  std::map<int, StageCost> measured() const;

 private:
  class Step;

  struct Message {
    int peer = 0;  // It is -1 for a message between two stages of this rank.
    int tag = 0;
    bool incoming = false;
    bool forward = false;
    int peer_index = 0;  // The index, in the peer's row, of the action at the other end.
    Action receiver;
  };

  struct ComputeOp {
    Action action;
    // These are indices into `messages_`, or -1 where the action has no such message.
    int input_message = -1;
    int output_message = -1;
  };

  int last_stage_;
  int microbatches_;
  bool in_order_;
  std::vector<ComputeOp> ops_;
  std::vector<Message> messages_;  // All ranks list their messages in the same order.
  // The latest timings, by stage and kind.
  std::map<int, std::array<std::deque<double>, 4>> seconds_;
};

}  // namespace stretto::detail::pipeline
