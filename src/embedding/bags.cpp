// The lookups of Bags. Its gradients and updates are in bags_updates.cpp.
#include "embedding/bags.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "base/errors.h"
#include "base/numbers.h"
#include "record/annotation.h"
#include "sched/host_work.h"
#include "sched/runtime.h"

namespace stretto::detail::embedding {
namespace {

// Counts the batch errors that this thread has thrown, over all modules.
thread_local std::uint64_t errors_thrown = 0;

// The text with a closing zero, padded to whole words.
WordBuffer buffer_of(const std::string& text) {
  const auto owner = std::make_shared<std::string>(text);
  owner->resize(round_up(text.size() + 1, sizeof(float)));
  return {owner, reinterpret_cast<std::byte*>(owner->data()), owner->size() / sizeof(float)};
}

std::span<const float> weights_of(const FeatureInput& input) {
  return input.weights.value_or(std::span<const float>());
}

}  // namespace

BatchHandle::BatchHandle(std::shared_ptr<const ShardingPlan> plan, int rank, const Batch& batch,
                         bool prefetched)
    : plan_(std::move(plan)), routing_(*plan_, rank, batch), prefetched_(prefetched) {
  if (!prefetched) return;
  for (const FeatureInput& input : batch.inputs) {
    const auto weights = weights_of(input);
    prefetched_inputs_.push_back({input.options,
                                  {input.ids.begin(), input.ids.end()},
                                  {input.bags.begin(), input.bags.end()},
                                  {weights.begin(), weights.end()}});
  }
}

bool BatchHandle::matches(const Batch& batch) const {
  if (!routing_.error().empty() || !batch.error.empty()) {
    return routing_.error() == error_in(batch, *plan_);
  }
  const auto equal = [](const CopiedInput& copy, const FeatureInput& input) {
    return copy.options == input.options && std::ranges::equal(copy.ids, input.ids) &&
           std::ranges::equal(copy.bags, input.bags) &&
           std::ranges::equal(std::as_bytes(std::span(copy.weights)),
                              std::as_bytes(weights_of(input)));
  };
  return std::ranges::equal(prefetched_inputs_, batch.inputs, equal);
}

Bags::Tables::Tables(std::shared_ptr<const ShardingPlan> plan, int rank)
    : plan(std::move(plan)), shards(*this->plan, rank) {
  for (std::size_t table = 0; table < shards.size(); ++table)
    accumulated.emplace_back(shards[table]);
}

Bags::Bags(std::shared_ptr<Communicator> communicator, ShardingPlan plan, const std::string& name,
           UpdateTime update_time)
    : communicator_(std::move(communicator)),
      runtime_(&communicator_->runtime()),
      global_ranks_(std::make_shared<const std::vector<int>>(communicator_->global_ranks())),
      tables_(std::make_shared<Tables>(std::make_shared<const ShardingPlan>(std::move(plan)),
                                       communicator_->rank())),
      update_time_(update_time),
      stream_(intern_stream(name)),
      prefetch_stream_(intern_stream(name + " ids")) {}

Heap& Bags::heap() const { return runtime_->endpoint().heap(); }

std::shared_ptr<Task> Bags::start(const std::shared_ptr<Exchange>& exchange, StreamId stream) {
  const std::string label = cat(*stream_, ": ", label_of(exchange->header.phase));
  const Annotated annotated({label});
  const OnStream scope(stream);
  return communicator_->submit(
      TaskKind::kCollective,
      exchange_call_sequence(exchange, heap(), communicator_->rank(), global_ranks_));
}

std::shared_ptr<Task> Bags::start(const std::shared_ptr<Exchange>& exchange, Phase phase) {
  exchange->header.phase = phase;
  exchange->header.batch = last_forward_ ? last_forward_->ids_->header.batch : 0;
  return start(exchange, stream_);
}

void Bags::queue(std::function<void(Tables&, int)> work) {
  last_work_ = run_on_host(
      *runtime_, stream_,
      [work = std::move(work), tables = tables_, threads = threads_] { work(*tables, threads); });
}

Bags::HandlePointer Bags::send(const Batch& batch, bool prefetched, bool present) {
  HandlePointer handle(new BatchHandle(tables_->plan, communicator_->rank(), batch, prefetched));
  const std::string& error = handle->routing_.error();
  Exchange& ids = *handle->ids_;
  ids.header = {
      .phase = Phase::kIds, .has_error = !error.empty(), .present = present, .batch = ++batches_};
  ids.out = handle->routing_.requests();
  // A rank with a bad batch sends the error's text instead of ids, so that all ranks can throw it.
  if (!error.empty()) std::ranges::fill(ids.out, buffer_of(error));
  if (!prefetched) send_empty_gradient();
  handle->ids_task_ = start(handle->ids_, prefetched ? prefetch_stream_ : stream_);
  return handle;
}

void Bags::look_up(const HandlePointer& handle) {
  send_empty_gradient();
  if (handle->results_task_) return;
  handle->results_->header = {.phase = Phase::kResults, .batch = handle->ids_->header.batch};
  if (handle->prefetched_) await_event(*runtime_, stream_, handle->ids_task_);
  queue([ids = handle->ids_, results = handle->results_, &heap = heap()](Tables& tables,
                                                                         int threads) {
    if (!ids->has_error())
      results->out = tables.shards.look_up(std::exchange(ids->in, {}), heap, threads);
  });
  handle->results_task_ = start(handle->results_, stream_);
}

void Bags::forward(const HandlePointer& handle) {
  look_up(handle);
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
  return handle.routing_.assemble(std::exchange(handle.results_->in, {}), heap(), threads_);
}

std::vector<int> Bags::ranks_without_batch(BatchHandle& handle) const {
  handle.ids_task_->wait();
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < global_ranks_->size(); ++rank) {
    if (!handle.ids_->headers[rank].present) ranks.push_back(global_ranks_->at(rank));
  }
  return ranks;
}

void Bags::flush() {
  send_empty_gradient();
  record_event(*runtime_, stream_)->wait();
  // This throws if an update failed, which may leave the tables half updated.
  if (last_work_) last_work_->wait();
  if (last_forward_ && !last_forward_->checked_ && last_forward_->errors_before_ == errors_thrown)
    check(*last_forward_);
}

}  // namespace stretto::detail::embedding
