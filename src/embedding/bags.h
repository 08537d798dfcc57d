#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "call/streams.h"
#include "comm/communicator.h"
#include "embedding/accumulated_gradient.h"
#include "embedding/batch_routing.h"
#include "embedding/exchange.h"
#include "embedding/gradient_messages.h"
#include "embedding/shards.h"
#include "stretto/export.h"

namespace stretto::detail::embedding {

// The state of one batch, from the exchange of its ids to its backward.
class STRETTO_API BatchHandle : public std::enable_shared_from_this<BatchHandle> {
 public:
  // Whether this is the batch that was prefetched.
  bool matches(const Batch& batch) const;
  // `data` has a row for each row of that output.
  OutputGradient gradient(std::size_t output, const float* data, std::size_t row_stride) const {
    return {{shared_from_this(), &routing_}, output, data, row_stride};
  }

 private:
  friend class Bags;

  struct CopiedInput {
    LookupOptions options;
    std::vector<std::int64_t> ids;
    std::vector<std::int64_t> bags;
    std::vector<float> weights;
  };

  BatchHandle(std::shared_ptr<const ShardingPlan> plan, int rank, const Batch& batch,
              bool prefetched);

  std::shared_ptr<const ShardingPlan> plan_;
  BatchRouting routing_;
  bool prefetched_;
  std::vector<CopiedInput> prefetched_inputs_;
  std::shared_ptr<Exchange> ids_ = std::make_shared<Exchange>();
  std::shared_ptr<Exchange> results_ = std::make_shared<Exchange>();
  std::shared_ptr<Task> ids_task_;
  std::shared_ptr<Task> results_task_;
  // How many batch errors this thread had thrown when the batch's forward began.
  std::uint64_t errors_before_ = 0;
  // A caller has waited for the batch, and has seen its error if it has one.
  bool checked_ = false;
};

enum class UpdateTime : std::uint8_t { kBackward, kStep };

// One rank's part of a set of sharded tables. Only one thread may use it at a time.
//
// Lookups and updates are queued on one stream, as host work and exchanges, so each lookup sees
// exactly the updates that the program issued before it. No function here waits for a peer unless
// its comment says so. Prefetched ids use a second stream.
//
// Every rank must queue the same series of exchanges, but a rank cannot see whether another's
// backward has reached the tables. So after `expect_gradient` each rank owes exactly one exchange
// of gradients. Its `backward` makes it, and otherwise an empty one goes ahead of whatever it
// queues next. A `backward` that is not owed must be made by all ranks. The exchanges' headers turn
// any difference between the ranks into an error.
class STRETTO_API Bags {
 public:
  using HandlePointer = std::shared_ptr<BatchHandle>;
  // Tells whether a GPU has finished copying some gradients, and owns their memory. Any thread may
  // call it.
  using HasArrived = std::function<bool()>;

  // `name` names the two streams, and must be the same on all ranks.
  Bags(std::shared_ptr<Communicator> communicator, ShardingPlan plan, const std::string& name,
       UpdateTime update_time);

  // A table's weights and optimizer state may be used only after `flush`.
  Shards& shards() { return tables_->shards; }
  // Sets how many threads the work may use that is queued from now on.
  void set_threads(int threads) { threads_ = threads; }

  // Sends a batch's ids. A batch that is not `prefetched` must be looked up next. `present` is
  // a flag for `ranks_without_batch`. Prefetching clears it when the loader has ended, and a
  // sharded model when no more batches follow in this forward.
  HandlePointer send(const Batch& batch, bool prefetched, bool present = true);
  // Queues the batch's lookup, unless that has been done.
  void look_up(const HandlePointer& handle);
  // Queues the lookup like `look_up`. It also waits for the previous forward, and throws that
  // forward's error if nobody has seen it.
  void forward(const HandlePointer& handle);
  // Waits for the batch's outputs. An error in any rank's batch is thrown as kInvalidArgument, and
  // leaves the tables unchanged.
  std::vector<WordBuffer> outputs(BatchHandle& handle);
  // Waits for the batch's ids, and returns the global ranks that sent them without `present`.
  std::vector<int> ranks_without_batch(BatchHandle& handle) const;

  // Notes that any rank may now make a backward.
  void expect_gradient() { gradient_pending_ = expected_since_step_ = true; }
  // Queues the exchange of all gradients of one backward. With UpdateTime::kBackward the update
  // follows, by `settings`, unless any rank's gradients are not finite. Gradients that come with
  // `copies` are read in their turn on the stream, so that backward need not wait for the GPU.
  void backward(std::vector<OutputGradient> gradients, std::vector<UpdateSettings> settings,
                std::vector<HasArrived> copies = {});
  // Sends an empty gradient, if the other ranks still expect one.
  void send_empty_gradient();
  // Returns how many updates were left out since the last call, for gradients that were not finite.
  int take_skipped_updates() { return tables_->skipped_updates.exchange(0); }

  // These five are for UpdateTime::kStep, and all ranks must call them alike. The step uses the
  // first rank's settings, and leaves the gradients as they are.
  void step(std::span<const UpdateSettings> settings);
  void clear_gradients(std::vector<int> tables, bool set_to_none);
  void scale_gradients(std::vector<int> tables, float factor);
  void clamp_gradients(std::vector<int> tables, float low, float high);
  // Waits for the norm of each table's whole gradient. The order is positive, and may be infinite.
  std::vector<double> gradient_norms(const std::vector<int>& tables, double order);

  // Waits until all updates have been applied.
  void flush();

 private:
  // What the host work on the stream uses. That work may outlive the Bags.
  struct Tables {
    Tables(std::shared_ptr<const ShardingPlan> plan, int rank);

    std::shared_ptr<const ShardingPlan> plan;
    Shards shards;
    std::vector<AccumulatedGradient> accumulated;
    std::atomic<int> skipped_updates = 0;
  };
  struct Update;

  void check(BatchHandle& handle) const;
  void exchange_gradients(const std::shared_ptr<Update>& update);
  void apply(const std::shared_ptr<Update>& update);
  void edit_gradients(std::vector<int> tables, std::function<void(AccumulatedGradient&)> edit);
  bool any_table(bool (ShardingPlan::*has_property)(int) const) const;
  // The exchange's `out` must be filled by the time that its turn comes.
  std::shared_ptr<Task> start(const std::shared_ptr<Exchange>& exchange, StreamId stream);
  std::shared_ptr<Task> start(const std::shared_ptr<Exchange>& exchange, Phase phase);
  // Queues host work, which is given the tables and the number of threads.
  void queue(std::function<void(Tables&, int)> work);
  Heap& heap() const;

  std::shared_ptr<Communicator> communicator_;
  Runtime* runtime_;
  std::shared_ptr<const std::vector<int>> global_ranks_;
  std::shared_ptr<Tables> tables_;
  UpdateTime update_time_;
  StreamId stream_;
  StreamId prefetch_stream_;
  int threads_ = 1;
  std::uint64_t batches_ = 0;
  std::shared_ptr<Task> last_work_;
  HandlePointer last_forward_;
  bool gradient_pending_ = false;     // The other ranks expect a gradient from this one.
  bool expected_since_step_ = false;  // So a backward may still come.
};

}  // namespace stretto::detail::embedding
