#include "embedding/bags.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/numbers.h"
#include "base/stopwatch.h"
#include "record/annotation.h"
#include "sched/host_work.h"
#include "sched/runtime.h"

namespace stretto::detail::embedding {
namespace {

// Counts the batch errors that this thread has thrown, over all modules.
thread_local std::uint64_t errors_thrown = 0;

bool has_invalid_batch(const Exchange& ids) {
  return std::ranges::any_of(ids.headers, &ExchangeHeader::has_error);
}

// The text with a closing zero, padded to whole words.
WordBuffer buffer_of(const std::string& text) {
  const auto owner = std::make_shared<std::string>(text);
  owner->resize(round_up(text.size() + 1, sizeof(float)));
  return {owner, reinterpret_cast<std::byte*>(owner->data()), owner->size() / sizeof(float)};
}

void await_device(const Communicator& group, const std::function<bool()>& has_arrived) {
  constexpr Duration kPause = std::chrono::microseconds(50);
  for (Stopwatch waited; !has_arrived(); std::this_thread::sleep_for(kPause)) {
    if (const auto failure = group.failure()) throw failure->error();
    if (waited.elapsed() > group.timeout()) {
      throw Error(ErrorKind::kTimeout,
                  cat("timed out after ", seconds(group.timeout()),
                      " waiting for its GPU to produce the gradients of its embeddings"));
    }
  }
}

}  // namespace

bool BatchHandle::matches(const Batch& batch) const { return routing_.matches(batch); }

Bags::Bags(std::shared_ptr<Communicator> communicator, ShardingPlan plan, const std::string& name,
           float epsilon)
    : communicator_(std::move(communicator)),
      plan_(std::make_shared<const ShardingPlan>(std::move(plan))),
      // Queued work may outlive this object, and the shards need the plan.
      shards_(new Shards(*plan_, communicator_->rank(), epsilon),
              [keep = plan_](Shards* shards) { delete shards; }),
      stream_(intern_stream(name)),
      prefetch_stream_(intern_stream(name + " ids")) {
  runtime_ = &communicator_->runtime();
  global_ranks_ = std::make_shared<const std::vector<int>>(communicator_->global_ranks());
}

void Bags::randomise(int table, std::uint64_t seed) { shards_->randomise(table, seed); }

std::shared_ptr<Task> Bags::start(const std::shared_ptr<Exchange>& exchange, StreamId stream) {
  constexpr std::array kPhases = {": ids", ": lookups", ": gradients", ": sums"};
  const std::string label = *stream_ + kPhases.at(static_cast<std::size_t>(exchange->header.phase));
  const Annotated annotated({label});
  const OnStream scope(stream);
  return communicator_->submit(TaskKind::kCollective,
                               exchange_call_sequence(exchange, runtime_->endpoint().heap(),
                                                      communicator_->rank(), global_ranks_));
}

Bags::HandlePointer Bags::send(const Batch& batch, bool prefetched, bool present) {
  HandlePointer handle(new BatchHandle(plan_, communicator_->rank(), batch));
  const std::string& error = handle->routing_.error();
  Exchange& ids = *handle->ids_;
  ids.header = {
      .phase = Phase::kIds, .has_error = !error.empty(), .present = present, .batch = ++batches_};
  ids.out = handle->routing_.take_requests();
  // A rank with a bad batch sends the error's text instead of ids, so that all ranks can throw it.
  if (!error.empty()) std::ranges::fill(ids.out, buffer_of(error));
  if (!prefetched) send_empty_gradient();
  handle->prefetched_ = prefetched;
  handle->ids_task_ = start(handle->ids_, prefetched ? prefetch_stream_ : stream_);
  return handle;
}

void Bags::look_up(const HandlePointer& handle) {
  send_empty_gradient();
  if (handle->results_task_) return;
  handle->results_->header = {.phase = Phase::kResults, .batch = handle->ids_->header.batch};
  if (handle->prefetched_) await_event(*runtime_, stream_, handle->ids_task_);
  run_on_host(*runtime_, stream_,
              [shards = shards_, ids = handle->ids_, results = handle->results_,
               &heap = runtime_->endpoint().heap()] {
                if (!has_invalid_batch(*ids)) results->out = shards->look_up(ids->in, heap);
              });
  handle->results_task_ = start(handle->results_, stream_);
}

void Bags::forward(const HandlePointer& handle, bool training) {
  look_up(handle);
  gradient_pending_ = training;
  const HandlePointer before = std::exchange(last_forward_, handle);
  handle->errors_before_ = errors_thrown;
  // A batch that was bad for two modules is reported once, by whichever is read first.
  if (before && !before->checked_ && before->errors_before_ == errors_thrown) check(*before);
}

void Bags::check(BatchHandle& handle) const {
  handle.results_task_->wait();
  handle.checked_ = true;
  const Exchange& ids = *handle.ids_;
  const auto bad_rank =
      std::ranges::find_if(ids.headers, &ExchangeHeader::has_error) - ids.headers.begin();
  if (bad_rank == std::ssize(ids.headers)) return;
  ++errors_thrown;
  reject(*stream_, ": in rank ", global_ranks_->at(bad_rank), "'s batch, ",
         reinterpret_cast<const char*>(ids.in[bad_rank].data), "; its tables are unchanged");
}

std::vector<WordBuffer> Bags::outputs(BatchHandle& handle) {
  check(handle);
  return handle.routing_.assemble(std::exchange(handle.results_->in, {}),
                                  runtime_->endpoint().heap());
}

std::vector<int> Bags::ranks_without_batch(BatchHandle& handle) const {
  handle.ids_task_->wait();
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < global_ranks_->size(); ++rank) {
    if (!handle.ids_->headers[rank].present) ranks.push_back(global_ranks_->at(rank));
  }
  return ranks;
}

void Bags::backward(const HandlePointer& handle, std::span<const Gradient> gradients,
                    double learning_rate, std::function<bool()> has_arrived) {
  const auto exchange =
      std::make_shared<Exchange>(Exchange{{.present = true, .learning_rate = learning_rate}});
  const auto distribute = [handle, exchange, &heap = runtime_->endpoint().heap(),
                           rows = std::vector(gradients.begin(), gradients.end())] {
    exchange->out = handle->routing_.distribute(rows, heap);
  };
  if (!has_arrived) distribute();
  // The backward of an earlier forward is one more update, which all ranks must make.
  if (handle == last_forward_) gradient_pending_ = false;
  send_empty_gradient();
  if (has_arrived) {
    run_on_host(*runtime_, stream_,
                [distribute, group = communicator_, has_arrived = std::move(has_arrived)] {
                  await_device(*group, has_arrived);
                  distribute();
                });
  }
  update(handle, exchange);
}

void Bags::send_empty_gradient() {
  if (std::exchange(gradient_pending_, false)) update(last_forward_, std::make_shared<Exchange>());
}

void Bags::update(const HandlePointer& handle, const std::shared_ptr<Exchange>& gradients) {
  struct State {
    std::shared_ptr<Exchange> gradients;
    Exchange grad_sync;
    Shards::PendingUpdate pending = {};
  };
  const std::uint64_t batch = handle->ids_->header.batch;
  gradients->header.phase = Phase::kGradients;
  gradients->header.batch = batch;
  const auto state =
      std::make_shared<State>(State{gradients, {{.phase = Phase::kGradSync, .batch = batch}}});

  start(gradients, stream_);
  last_update_ = run_on_host(*runtime_, stream_, [shards = shards_, ids = handle->ids_, state] {
    // The learning rate comes from the first rank that has a gradient. A rank that sent an empty
    // one may have moved on to another rate by then.
    const auto sender = std::ranges::find_if(state->gradients->headers, &ExchangeHeader::present);
    if (sender == state->gradients->headers.end()) return;
    state->pending.learning_rate = static_cast<float>(sender->learning_rate);
    state->grad_sync.out = shards->update(ids->in, state->gradients->in, state->pending);
  });
  if (!shards_->needs_grad_sync()) return;
  // The pointer to the exchange shares the ownership of the whole state.
  start({state, &state->grad_sync}, stream_);
  last_update_ = run_on_host(*runtime_, stream_, [shards = shards_, state] {
    shards->finish_update(state->pending, state->grad_sync.in);
  });
}

void Bags::flush() {
  send_empty_gradient();
  record_event(*runtime_, stream_)->wait();
  // This throws if the update failed, which may leave the tables half updated.
  if (last_update_) last_update_->wait();
  if (last_forward_ && !last_forward_->checked_ && last_forward_->errors_before_ == errors_thrown)
    check(*last_forward_);
}

}  // namespace stretto::detail::embedding
