#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "call/streams.h"
#include "embedding/batch_routing.h"
#include "embedding/exchange.h"
#include "embedding/shards.h"
#include "sched/communicator.h"

namespace stretto::detail::embedding {

// One batch on its way through a Bags.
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
  std::uint64_t errors_before_ = 0;
  bool prefetched_ = false;
  bool checked_ = false;  // Somebody has waited for it, and seen its fault if it has one.
};

// One rank's end of a set of sharded tables. One thread at a time uses it.
//
// Lookups and updates are queued on one stream, as host work and exchanges, so each lookup sees
// exactly the updates that the program issued before it, and no call here waits for a peer unless
// it says so. Every rank queues the same series: a rank that has no gradient for a batch sends an
// empty one before whatever it queues next. Ids that are sent early use a second stream.
class STRETTO_API Bags {
 public:
  using HandlePointer = std::shared_ptr<BatchHandle>;

  // `name` is its streams', and the same on all ranks.
  Bags(std::shared_ptr<Communicator> communicator, ShardingPlan plan, const std::string& name,
       float epsilon);

  // Use them only after `flush`.
  const WordBuffer& weights(int table) const { return shards_->weights(table); }
  const WordBuffer& state(int table) const { return shards_->state(table); }
  void randomise(int table, std::uint64_t seed);

  // Sends a batch's ids. If it is not `prefetched`, it must be looked up next.
  HandlePointer send(const Batch& batch, bool prefetched, bool present = true);
  // Queues its lookup, unless that has been done.
  void look_up(const HandlePointer& handle);
  // The same for a forward, which owes a gradient if it is `training`. Then it waits for the
  // forward before, and throws that one's fault if nobody has seen it.
  void forward(const HandlePointer& handle, bool training);
  void backward(const HandlePointer& handle, std::span<const Gradient> gradients,
                double learning_rate);

  // Sends an empty gradient for the last forward, if it still owes one.
  void send_empty_gradient();

  // These wait. A fault in any rank's batch is thrown as kInvalidArgument, and changes nothing.
  std::vector<WordBuffer> outputs(BatchHandle& handle);
  // The global ranks that sent their ids as not present.
  std::vector<int> ranks_without_batch(BatchHandle& handle) const;
  // Until all updates have been applied.
  void flush();

 private:
  void update(const HandlePointer& handle, std::vector<WordBuffer> gradients,
              const ExchangeHeader& header);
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
  bool gradient_pending_ = false;  // For the last forward.
};

}  // namespace stretto::detail::embedding
