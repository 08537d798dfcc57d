#include "embedding/bags.h"

#include <algorithm>

#include "base/errors.h"
#include "record/annotation.h"
#include "sched/host_work.h"
#include "sched/runtime.h"

namespace stretto::detail::embedding {
namespace {

thread_local std::uint64_t faults_thrown = 0;

bool is_void(const Exchange& ids) { return std::ranges::any_of(ids.notes, &Note::faulty); }

Block block_of(const std::string& text) {
  const auto owner = std::make_shared<std::string>(text);
  owner->resize(round_up(text.size() + 1, sizeof(float)));
  return {owner, reinterpret_cast<std::byte*>(owner->data()), owner->size() / sizeof(float)};
}

}  // namespace

bool Ticket::is_of(const Batch& batch) const { return request_.is_of(batch); }

Bags::Bags(std::shared_ptr<Communicator> communicator, Plan plan, const std::string& name,
           float epsilon)
    : communicator_(std::move(communicator)),
      plan_(std::make_shared<const Plan>(std::move(plan))),
      // Queued work may outlive this object, and the shards need the plan.
      shards_(new Shards(*plan_, communicator_->rank(), epsilon),
              [keep = plan_](Shards* shards) { delete shards; }),
      stream_(intern_stream(name)),
      early_stream_(intern_stream(name + " ids")) {
  Setup all = communicator_->whole();
  runtime_ = all.runtime;
  global_ranks_ = std::make_shared<const std::vector<int>>(std::move(all.global_ranks));
}

void Bags::randomise(int table, std::uint64_t seed) { shards_->randomise(table, seed); }

std::shared_ptr<Task> Bags::start(const std::shared_ptr<Exchange>& exchange, StreamId stream) {
  constexpr std::array kPhases = {": ids", ": lookups", ": gradients", ": sums"};
  const std::string label = *stream_ + kPhases.at(static_cast<std::size_t>(exchange->note.phase));
  const Annotated annotated({label});
  const OnStream scope(stream);
  return communicator_->submit(TaskKind::kCollective,
                               exchange_call_sequence(exchange, runtime_->endpoint().heap(),
                                                      communicator_->rank(), global_ranks_));
}

Bags::TicketPointer Bags::send(const Batch& batch, bool early, bool present) {
  TicketPointer ticket(new Ticket(plan_, communicator_->rank(), batch));
  const std::string& fault = ticket->request_.fault();
  Exchange& ids = *ticket->ids_;
  ids.note = {
      .phase = Phase::kIds, .faulty = !fault.empty(), .present = present, .batch = ++batches_};
  ids.out = ticket->request_.take_orders();
  if (!fault.empty()) std::ranges::fill(ids.out, block_of(fault));
  if (!early) settle_debt();
  ticket->early_ = early;
  ticket->ids_task_ = start(ticket->ids_, early ? early_stream_ : stream_);
  return ticket;
}

void Bags::look_up(const TicketPointer& ticket) {
  settle_debt();
  if (ticket->answers_task_) return;
  ticket->answers_->note = {.phase = Phase::kAnswers, .batch = ticket->ids_->note.batch};
  if (ticket->early_) await_event(*runtime_, stream_, ticket->ids_task_);
  run_on_host(*runtime_, stream_,
              [shards = shards_, ids = ticket->ids_, answers = ticket->answers_,
               &heap = runtime_->endpoint().heap()] {
                if (!is_void(*ids)) answers->out = shards->answer(ids->in, heap);
              });
  ticket->answers_task_ = start(ticket->answers_, stream_);
}

void Bags::forward(const TicketPointer& ticket, bool training) {
  look_up(ticket);
  owes_gradient_ = training;
  const TicketPointer before = std::exchange(last_forward_, ticket);
  ticket->faults_before_ = faults_thrown;
  // A batch that was bad for two modules is reported once, by whichever is read first.
  if (before && !before->checked_ && before->faults_before_ == faults_thrown) check(*before);
}

void Bags::check(Ticket& ticket) const {
  ticket.answers_task_->wait();
  ticket.checked_ = true;
  const Exchange& ids = *ticket.ids_;
  const auto guilty = std::ranges::find_if(ids.notes, &Note::faulty) - ids.notes.begin();
  if (guilty == std::ssize(ids.notes)) return;
  ++faults_thrown;
  reject(*stream_, ": in rank ", global_ranks_->at(guilty), "'s batch, ",
         reinterpret_cast<const char*>(ids.in[guilty].data), "; its tables are unchanged");
}

std::vector<Block> Bags::outputs(Ticket& ticket) {
  check(ticket);
  return ticket.request_.assemble(std::exchange(ticket.answers_->in, {}),
                                  runtime_->endpoint().heap());
}

std::vector<int> Bags::absent(Ticket& ticket) const {
  ticket.ids_task_->wait();
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < global_ranks_->size(); ++rank) {
    if (!ticket.ids_->notes[rank].present) ranks.push_back(global_ranks_->at(rank));
  }
  return ranks;
}

void Bags::backward(const TicketPointer& ticket, std::span<const Gradient> gradients,
                    double learning_rate) {
  std::vector<Block> blocks = ticket->request_.distribute(gradients, runtime_->endpoint().heap());
  // The backward of an earlier forward is one more update, which all ranks must make.
  if (ticket == last_forward_) owes_gradient_ = false;
  settle_debt();
  update(ticket, std::move(blocks), {.present = true, .learning_rate = learning_rate});
}

void Bags::settle_debt() {
  if (std::exchange(owes_gradient_, false)) update(last_forward_, {}, {});
}

void Bags::update(const TicketPointer& ticket, std::vector<Block> gradients, const Note& note) {
  struct State {
    Exchange gradients;
    Exchange consultation;
    Shards::Unfinished rest = {};
  };
  const std::uint64_t batch = ticket->ids_->note.batch;
  const auto state = std::make_shared<State>(State{{note, std::move(gradients)}, {}});
  state->gradients.note.phase = Phase::kGradients;
  state->gradients.note.batch = batch;
  state->consultation.note = {.phase = Phase::kConsultation, .batch = batch};

  start({state, &state->gradients}, stream_);
  last_update_ = run_on_host(*runtime_, stream_, [shards = shards_, ids = ticket->ids_, state] {
    // A rank without a gradient has perhaps moved on to another learning rate.
    const auto giver = std::ranges::find_if(state->gradients.notes, &Note::present);
    if (giver == state->gradients.notes.end()) return;
    state->rest.learning_rate = static_cast<float>(giver->learning_rate);
    state->consultation.out = shards->update(ids->in, state->gradients.in, state->rest);
  });
  if (!shards_->consults()) return;
  start({state, &state->consultation}, stream_);
  last_update_ = run_on_host(*runtime_, stream_, [shards = shards_, state] {
    shards->finish_update(state->rest, state->consultation.in);
  });
}

void Bags::flush() {
  settle_debt();
  record_event(*runtime_, stream_)->wait();
  if (last_update_) last_update_->wait();  // If it failed, the tables may be half updated.
  if (last_forward_ && !last_forward_->checked_ && last_forward_->faults_before_ == faults_thrown)
    check(*last_forward_);
}

}  // namespace stretto::detail::embedding
