#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "call/streams.h"
#include "comm/communicator.h"
#include "embedding/batch_routing.h"
#include "embedding/exchange.h"
#include "embedding/shards.h"
#include "stretto/export.h"

namespace stretto::detail::embedding {

// The state of one batch, from the exchange of its ids to its backward.
class STRETTO_API BatchHandle {
 public:
  bool matches(const Batch& batch) const;

 private:
  friend class Bags;

  BatchHandle(std::shared_ptr<const ShardingPlan> plan, int rank, const Batch& batch)
      : plan_(std::move(plan)), routing_(*plan_, rank, batch) {}

  std::shared_ptr<const ShardingPlan> plan_;
  BatchRouting routing_;
  std::shared_ptr<Exchange> ids_ = std::make_shared<Exchange>();
  std::shared_ptr<Exchange> results_ = std::make_shared<Exchange>();
  std::shared_ptr<Task> ids_task_;
  std::shared_ptr<Task> results_task_;
  // How many batch errors this thread had thrown when the batch's forward began.
  std::uint64_t errors_before_ = 0;
  bool prefetched_ = false;
  // A caller has waited for the batch, and has seen its error if it has one.
  bool checked_ = false;
};

// One rank's part of a set of sharded tables. Only one thread may use it at a time.
//
// Lookups and updates are queued on one stream, as host work and exchanges, so each lookup sees
// exactly the updates that the program issued before it. No function here waits for a peer unless
// its comment says so. Every rank must queue the same series of exchanges, so a rank that has no
// gradient for a batch sends an empty one before whatever it queues next. Prefetched ids use a
// second stream.
class STRETTO_API Bags {
 public:
  using HandlePointer = std::shared_ptr<BatchHandle>;

  // `name` names the two streams, and must be the same on all ranks.
  Bags(std::shared_ptr<Communicator> communicator, ShardingPlan plan, const std::string& name,
       float epsilon);

  // A table's weights and optimizer state may be used only after `flush`.
  const WordBuffer& weights(int table) const { return shards_->weights(table); }
  const WordBuffer& state(int table) const { return shards_->state(table); }
  void randomise(int table, std::uint64_t seed);

  // Sends a batch's ids. A batch that is not `prefetched` must be looked up next. `present` is
  // false on a rank whose loader has no more batches.
  HandlePointer send(const Batch& batch, bool prefetched, bool present = true);
  // Queues the batch's lookup, unless that has been done.
  void look_up(const HandlePointer& handle);
  // Queues the lookup like `look_up`; with `training`, the other ranks then expect a gradient for
  // the batch. It also waits for the previous forward, and throws that forward's error if nobody
  // has seen it.
  void forward(const HandlePointer& handle, bool training);
  // Queues the exchange of the batch's gradients, and the update of the tables. Gradients that a
  // GPU is still copying come with `has_arrived`, which any thread may ask, and which owns their
  // memory. They are then read in their turn on the stream, so that backward need not wait.
  void backward(const HandlePointer& handle, std::span<const Gradient> gradients,
                double learning_rate, std::function<bool()> has_arrived = {});

  // Sends an empty gradient for the last forward, if the other ranks still expect one.
  void send_empty_gradient();

  // Waits for the batch's outputs. An error in any rank's batch is thrown as kInvalidArgument, and
  // leaves the tables unchanged.
  std::vector<WordBuffer> outputs(BatchHandle& handle);
  // Waits for the batch's ids, and returns the global ranks that sent them without `present`.
  std::vector<int> ranks_without_batch(BatchHandle& handle) const;
  // Waits until all updates have been applied.
  void flush();

 private:
  // Its `out` must be filled by the time that its turn comes.
  void update(const HandlePointer& handle, const std::shared_ptr<Exchange>& gradients);
  void check(BatchHandle& handle) const;
  std::shared_ptr<Task> start(const std::shared_ptr<Exchange>& exchange, StreamId stream);

  std::shared_ptr<Communicator> communicator_;
  Runtime* runtime_;
  std::shared_ptr<const std::vector<int>> global_ranks_;
  std::shared_ptr<const ShardingPlan> plan_;
  std::shared_ptr<Shards> shards_;
  StreamId stream_;
  StreamId prefetch_stream_;
  std::uint64_t batches_ = 0;
  std::shared_ptr<Task> last_update_;
  HandlePointer last_forward_;
  bool gradient_pending_ = false;  // The last forward's gradient has yet to be sent.
};

}  // namespace stretto::detail::embedding
