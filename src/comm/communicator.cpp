#include "comm/communicator.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/numbers.h"
#include "base/text.h"
#include "bootstrap/bootstrap.h"
#include "bootstrap/shrink.h"
#include "comm/process.h"
#include "comm/recorder.h"
#include "p2p/matcher.h"
#include "transport/shm/channel.h"

namespace stretto::detail {
namespace {

GroupSpec with_runtime(GroupSpec spec) {
  if (!spec.runtime) spec.runtime = process_runtime;
  return spec;
}

std::vector<Transport*> transports_of(const GroupParts& parts) {
  std::vector<Transport*> transports = {parts.shm.get()};
  if (parts.net) transports.push_back(parts.net.get());
  return transports;
}

std::shared_ptr<const Job> job_of(const GroupState& group) {
  Job job = {.own_rank = group.global(group.rank())};
  for (int rank = 0; rank < group.size(); ++rank) {
    job.processes[group.global(rank)] = group.process_of(rank);
    job.hosts[group.global(rank)] = group.topology().name_of(group.topology().host_of(rank));
  }
  return std::make_shared<const Job>(std::move(job));
}

}  // namespace

std::shared_ptr<Communicator> Communicator::join(GroupSpec spec, Store& store,
                                                 const Connect& connect,
                                                 const std::vector<const Communicator*>& related) {
  std::vector<const GroupParts*> related_parts;
  related_parts.reserve(related.size());
  for (const Communicator* other : related) related_parts.push_back(other->parts_.get());
  return make(
      bootstrap_through_store(with_runtime(std::move(spec)), store, connect, related_parts));
}

std::shared_ptr<Communicator> Communicator::join(GroupSpec spec, const AllGather& all_gather,
                                                 const Connect& connect) {
  return make(bootstrap_through_all_gather(with_runtime(std::move(spec)), all_gather, connect));
}

std::shared_ptr<Communicator> Communicator::subgroup(const std::vector<int>& ranks,
                                                     GroupOptions options, bool takes_cuda) const {
  return make(bootstrap_subgroup(*parts_, ranks, std::move(options), takes_cuda), job_);
}

std::shared_ptr<Communicator> Communicator::shrink() {
  runtime_.check_not_forked();
  if (is_shrinking_.test_and_set()) reject("shrink: ", label(), " is being shrunk already");
  const std::shared_ptr<void> clear_at_end(nullptr, [&](void*) { is_shrinking_.clear(); });
  GroupParts survivors = bootstrap_survivors(*parts_);
  runtime_.scheduler().drain(this, kForever);  // The group has failed, so its tasks soon end.
  return make_successor(std::move(survivors));
}

std::shared_ptr<Communicator> Communicator::without(const std::vector<int>& excluded) const {
  std::vector<int> ranks = iota(size_);
  std::erase_if(ranks, [&](int rank) { return std::ranges::count(excluded, rank) > 0; });
  return make_successor(bootstrap_successor(*parts_, ranks));
}

std::shared_ptr<Communicator> Communicator::make_successor(GroupParts parts) const {
  auto successor = make(std::move(parts), job_);
  successor->rename(name_after_shrinking(name()));
  successor->set_timeout(timeout());
  return successor;
}

std::shared_ptr<Communicator> Communicator::make(GroupParts parts, std::shared_ptr<const Job> job) {
  Runtime& runtime = parts.shm->runtime();
  if (!job) {
    job = job_of(*parts.state);
    runtime.status().add_job(job);
  }
  auto communicator = runtime.owning(new Communicator(std::move(parts), std::move(job)));
  runtime.add_exit_hook(communicator);
  return communicator;
}

Communicator::Communicator(GroupParts parts, std::shared_ptr<const Job> job)
    : parts_(std::make_unique<GroupParts>(std::move(parts))),
      runtime_(parts_->shm->runtime()),
      rank_(parts_->state->rank()),
      size_(parts_->state->size()),
      spans_hosts_(parts_->state->spans_hosts()),
      needs_engine_threads_(spans_hosts_ && parts_->net->needs_engine_threads()),
      default_channel_(parts_->shm->channel_of(nullptr)),
      matcher_(std::make_unique<Matcher>(*parts_->shm, transports_of(*parts_))),
      job_(std::move(job)) {
  const GroupState& group = *parts_->state;
  if (runtime_.record().keep(Settings::read(), group.id(), group.global(rank_))) {
    recorder_ = std::make_unique<Recorder>(runtime_.record(), group);
  }
}

Communicator::~Communicator() { close(kClosingGrace); }

const std::vector<int>& Communicator::global_ranks() const { return parts_->state->global_ranks(); }

GroupState& Communicator::state() const { return *parts_->state; }

std::uint64_t Communicator::id() const { return parts_->state->id(); }

bool Communicator::all_ranks_take_cuda() const { return parts_->all_ranks_take_cuda; }

const GroupOptions& Communicator::options() const { return parts_->state->options(); }

const std::string& Communicator::name() const { return parts_->state->name(); }

std::string Communicator::label() const { return parts_->state->label(); }

Duration Communicator::timeout() const { return parts_->state->timeout(); }

void Communicator::set_timeout(Duration timeout) { parts_->state->set_timeout(timeout); }

void Communicator::rename(const std::string& name) {
  parts_->state->rename(name);
  default_channel_.relabel();
  matcher_->relabel();
}

void Communicator::abort() {
  if (runtime_.in_forked_child()) return;
  GroupState& group = *parts_->state;
  group.fail({.kind = ErrorKind::kAborted,
              .ranks = {rank_},
              .text = cat(group.label(), " was aborted by rank ", group.global(rank_))});
}

void Communicator::fail(ErrorKind kind, const std::vector<int>& at_fault, const std::string& text) {
  GroupState& group = *parts_->state;
  group.fail({.kind = kind, .ranks = group.in_group(at_fault), .text = text});
}

void Communicator::note_refusal(const std::string& reason) const {
  if (!runtime_.in_forked_child()) runtime_.status().note_refusal(reason);
}

std::optional<Failure> Communicator::failure() const {
  return runtime_.in_forked_child() ? std::nullopt : parts_->state->peek_failure();
}

void Communicator::flush() {
  if (runtime_.in_forked_child() || Runtime::in_signal_handler()) return;
  runtime_.scheduler().flush(this);
}

void Communicator::close(Duration grace) {
  if (runtime_.in_forked_child()) return;
  Scheduler& scheduler = runtime_.scheduler();
  scheduler.drain(this, grace);
  parts_->state->close();
  scheduler.drain(this, kForever);  // The tasks that are left now fail at their next step.
  scheduler.free_deferred();
}

void Communicator::on_exit(ExitStage stage, ExitState /*state*/) {
  if (stage == ExitStage::kClose) close(Duration(0));
}

}  // namespace stretto::detail
