// The gradients and updates of Bags.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/stopwatch.h"
#include "embedding/bags.h"

namespace stretto::detail::embedding {
namespace {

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

// What the exchanges and the host work of one backward, or of one step, hand on to each other.
struct Bags::Update {
  std::shared_ptr<Exchange> messages = std::make_shared<Exchange>();
  std::shared_ptr<Exchange> replica_sums = std::make_shared<Exchange>();
  std::shared_ptr<Exchange> squares = std::make_shared<Exchange>();
  TableGradients gradients;
};

bool Bags::any_table(bool (ShardingPlan::*has_property)(int) const) const {
  const ShardingPlan& plan = *tables_->plan;
  for (int table = 0; table < std::ssize(plan.tables()); ++table) {
    if ((plan.*has_property)(table)) return true;
  }
  return false;
}

void Bags::backward(std::vector<OutputGradient> gradients, std::vector<UpdateSettings> settings,
                    std::vector<HasArrived> copies) {
  const auto update = std::make_shared<Update>();
  auto write = [messages = update->messages, gradients = std::move(gradients),
                settings = std::move(settings), &heap = heap()](const Tables& tables, int threads) {
    auto written = write_gradient_messages(*tables.plan, gradients, settings, heap, threads);
    messages->out = std::move(written.buffers);
    messages->header.has_error = !written.are_finite;
  };
  if (copies.empty()) {
    write(*tables_, threads_);
  } else {
    queue([write = std::move(write), copies = std::move(copies), group = communicator_](
              const Tables& tables, int threads) {
      for (const HasArrived& has_arrived : copies) await_device(*group, has_arrived);
      write(tables, threads);
    });
  }
  exchange_gradients(update);
}

void Bags::send_empty_gradient() {
  if (gradient_pending_) exchange_gradients(std::make_shared<Update>());
}

void Bags::exchange_gradients(const std::shared_ptr<Update>& update) {
  gradient_pending_ = false;
  const bool updates_now = update_time_ == UpdateTime::kBackward;
  start(update->messages, Phase::kGradients);
  queue([update, updates_now](Tables& tables, int threads) {
    if (updates_now && update->messages->has_error()) {
      ++tables.skipped_updates;
      return;
    }
    update->gradients = read_gradient_messages(tables.shards, update->messages->in, threads);
    update->replica_sums->out = write_replica_sums(*tables.plan, update->gradients);
  });
  if (any_table(&ShardingPlan::has_replicas)) {
    start(update->replica_sums, Phase::kReplicaSums);
    queue([update](const Tables& tables, int) {
      add_up_replica_sums(*tables.plan, update->replica_sums->in, update->gradients);
    });
  }
  if (updates_now) return apply(update);
  queue([update](Tables& tables, int threads) {
    ForkJoin jobs;
    for (std::size_t table = 0; table < update->gradients.size(); ++table) {
      if (const auto& gradient = update->gradients[table])
        tables.accumulated[table].add(*gradient, jobs);
    }
    jobs.run(threads);
  });
}

void Bags::apply(const std::shared_ptr<Update>& update) {
  if (any_table(&ShardingPlan::shares_squares)) {
    queue([update](const Tables& tables, int threads) {
      update->squares->out = tables.shards.write_squares(
          update->gradients, settings_in(update->messages->in), threads);
    });
    start(update->squares, Phase::kSquares);
  }
  queue([update](Tables& tables, int threads) {
    tables.shards.update(update->gradients, settings_in(update->messages->in), update->squares->in,
                         threads);
  });
}

// The exchange of the settings also shows whether every rank is making this step.
void Bags::step(std::span<const UpdateSettings> settings) {
  send_empty_gradient();
  expected_since_step_ = false;
  const auto update = std::make_shared<Update>();
  update->messages->out = write_gradient_messages(*tables_->plan, {}, settings, heap(), 1).buffers;
  start(update->messages, Phase::kStep);
  queue([update](const Tables& tables, int) {
    for (const auto& accumulated : tables.accumulated)
      update->gradients.push_back(accumulated.terms());
  });
  apply(update);
}

void Bags::edit_gradients(std::vector<int> tables, std::function<void(AccumulatedGradient&)> edit) {
  send_empty_gradient();
  queue([chosen = std::move(tables), edit = std::move(edit)](Tables& all, int) {
    for (const int table : chosen) edit(all.accumulated.at(table));
  });
}

// A rank whose backward did not reach the tables cannot tell whether the others' came before this
// call or will come after it. So a gradient is exchanged on either side.
void Bags::clear_gradients(std::vector<int> tables, bool set_to_none) {
  edit_gradients(std::move(tables),
                 [set_to_none](AccumulatedGradient& gradient) { gradient.clear(set_to_none); });
  gradient_pending_ = expected_since_step_;
}

void Bags::scale_gradients(std::vector<int> tables, float factor) {
  edit_gradients(std::move(tables), [factor](AccumulatedGradient& gradient) {
    for (float& value : gradient.values()) value *= factor;
  });
}

void Bags::clamp_gradients(std::vector<int> tables, float low, float high) {
  if (!(low <= 0 && high >= 0)) {
    reject("a table's gradient is sparse, so it cannot be clamped from ", low, " to ", high);
  }
  edit_gradients(std::move(tables), [low, high](AccumulatedGradient& gradient) {
    for (float& value : gradient.values()) value = std::clamp(value, low, high);
  });
}

std::vector<double> Bags::gradient_norms(const std::vector<int>& tables, double order) {
  if (!(order > 0)) reject("the norm of a table's gradient needs a positive order, not ", order);
  send_empty_gradient();
  const auto exchange = std::make_shared<Exchange>();
  queue([exchange, tables, order, rank = communicator_->rank()](const Tables& all, int) {
    WordWriter writer;
    for (const int table : tables) {
      const bool is_counted = rank == 0 || !all.plan->has_replicas(table);
      const double sum = is_counted ? all.accumulated.at(table).sum_of_powers(order) : 0;
      writer.append(std::span(&sum, 1));
    }
    exchange->out.assign(all.plan->ranks(), std::move(writer).finish());
  });
  start(exchange, Phase::kNorms)->wait();

  const auto& messages = exchange->in;
  if (std::ranges::adjacent_find(messages, std::not_equal_to(), &WordBuffer::words) !=
      messages.end()) {
    reject("the ranks are taking the gradients' norms of different tables");
  }
  std::vector<WordReader> readers(messages.begin(), messages.end());
  std::vector<double> norms(tables.size());
  std::vector<double> sums(readers.size());
  for (double& norm : norms) {
    std::ranges::transform(readers, sums.begin(),
                           [](WordReader& in) { return in.take<double>(1)[0]; });
    norm = norm_from(sums, order);
  }
  return norms;
}

}  // namespace stretto::detail::embedding
