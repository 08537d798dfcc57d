#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "call/streams.h"
#include "embedding/exchange.h"
#include "embedding/request.h"
#include "embedding/shards.h"
#include "sched/communicator.h"

namespace stretto::detail::embedding {

// One batch on its way through a Bags.
class STRETTO_API Ticket {
 public:
  bool is_of(const Batch& batch) const;

 private:
  friend class Bags;

  Ticket(std::shared_ptr<const Plan> plan, int rank, const Batch& batch)
      : plan_(std::move(plan)), request_(*plan_, rank, batch) {}

  std::shared_ptr<const Plan> plan_;
  Request request_;
  std::shared_ptr<Exchange> ids_ = std::make_shared<Exchange>();
  std::shared_ptr<Exchange> answers_ = std::make_shared<Exchange>();
  std::shared_ptr<Task> ids_task_;
  std::shared_ptr<Task> answers_task_;
  std::uint64_t faults_before_ = 0;
  bool early_ = false;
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
  using TicketPointer = std::shared_ptr<Ticket>;

  // `name` is its streams', and the same on all ranks.
  Bags(std::shared_ptr<Communicator> communicator, Plan plan, const std::string& name,
       float epsilon);

  // Use them only after `flush`.
  const Block& weights(int table) const { return shards_->weights(table); }
  const Block& state(int table) const { return shards_->state(table); }
  void randomise(int table, std::uint64_t seed);

  // Sends a batch's ids. If it is not `early`, it must be looked up next.
  TicketPointer send(const Batch& batch, bool early, bool present = true);
  // Queues its lookup, unless that has been done.
  void look_up(const TicketPointer& ticket);
  // The same for a forward, which owes a gradient if it is `training`. Then it waits for the
  // forward before, and throws that one's fault if nobody has seen it.
  void forward(const TicketPointer& ticket, bool training);
  void backward(const TicketPointer& ticket, std::span<const Gradient> gradients,
                double learning_rate);

  // Sends an empty gradient for the last forward, if it still owes one.
  void settle_debt();

  // These wait. A fault in any rank's batch is thrown as kInvalidArgument, and changes nothing.
  std::vector<Block> outputs(Ticket& ticket);
  // The global ranks that sent their ids as not present.
  std::vector<int> absent(Ticket& ticket) const;
  // Until all updates have been applied.
  void flush();

 private:
  void update(const TicketPointer& ticket, std::vector<Block> gradients, const Note& note);
  void check(Ticket& ticket) const;
  std::shared_ptr<Task> start(const std::shared_ptr<Exchange>& exchange, StreamId stream);

  std::shared_ptr<Communicator> communicator_;
  Runtime* runtime_;
  std::shared_ptr<const std::vector<int>> global_ranks_;
  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Shards> shards_;
  StreamId stream_;
  StreamId early_stream_;
  std::uint64_t batches_ = 0;
  std::shared_ptr<Task> last_update_;
  TicketPointer last_forward_;
  bool owes_gradient_ = false;  // For the last forward.
};

}  // namespace stretto::detail::embedding
