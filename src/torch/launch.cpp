// How a planned call is started, profiled and coalesced.

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "record/annotation.h"
#include "torch/backend.h"
#include "torch/sites.h"

namespace stretto::adapter {

Backend::Handle Backend::launch(Plan& plan, c10d::OpType type, CallMode mode) {
  plan.validate(rank_, size_);
  if (mode.timeout.count() > 0) plan.set_timeout(detail::limit_from(mode.timeout));
  if (!recorded_ && !at::hasCallbacks()) return dispatch(plan, type, mode);
  using enum Plan::Use;
  const detail::Annotated annotated({{}, plan.first_shape(kRead), plan.first_shape(kWrite)});
  if (!at::hasCallbacks() || plan.calls().empty()) return dispatch(plan, type, mode);
  return profiled({type, mode.async, plan.calls(), plan.tensors(kRead), plan.tensors(kWrite)},
                  [&] { return dispatch(plan, type, mode); });
}

Backend::Handle Backend::profiled(const Parameters& parameters,
                                  const std::function<Handle()>& start) {
  const bool transfer = is_transfer(parameters.calls[0].signature.op);
  const std::string name = getGroupUid().empty() ? options_->group_name : getGroupUid();
  const auto profile = std::make_shared<Profile>(
      ProfiledGroup{traits_.asked_as, name, getGroupDesc(), global_ranks_, rank_},
      (transfer ? transfers_ : sequence_).load() + 1, transfer);
  Handle work;
  profile->around_issue(parameters, [&] { work = start(); });
  if (parameters.async) {
    static_cast<TaskWork&>(*work).set_profile(profile);
  } else {
    profile->end_span();
    profile->around_wait([] {});
  }
  return work;
}

bool Backend::needs_work(CallMode mode) const {
  return mode.async || has_flight_recorder_.load() ||
         c10d::allow_inflight_collective_as_graph_input();
}

Backend::Handle Backend::dispatch(Plan& plan, c10d::OpType type, CallMode mode) {
  if (const detail::Call* call = plan.plain_call(); call != nullptr && !needs_work(mode)) {
    sequence_.fetch_add(1, std::memory_order_relaxed);
    call->site = origin_of_call().site;
    communicator().run(*call);
    return nullptr;
  }
  const detail::Op op = plan.op();
  Tensors results = plan.results();
  return submit(kind_of(op), std::move(plan).into_call_sequence(), std::move(results), type, mode);
}

Backend::Handle Backend::submit(detail::TaskKind kind,
                                std::unique_ptr<detail::CallSequence> call_sequence,
                                Tensors results, c10d::OpType type, CallMode mode) {
  const std::uint64_t sequence = ++(kind == detail::TaskKind::kTransfer ? transfers_ : sequence_);
  auto task = communicator().submit(kind, std::move(call_sequence));
  if (!needs_work(mode)) {
    task->wait();
    return nullptr;
  }
  return hand_out(c10::make_intrusive<TaskWork>(
                      rank_, type, sequence, TaskWork::Tasks{std::move(task)}, std::move(results)),
                  mode);
}

Backend::Handle Backend::hand_out(c10::intrusive_ptr<TaskWork> work, CallMode mode) {
  work->set_timeout(mode.timeout.count() > 0 ? mode.timeout : options_->timeout);
  if (is_timed_.load()) work->start_timing();
  if (has_flight_recorder_.load()) {
    work->note_flight_recorder();
    if (auto report = completion_report(work->getCompletionKey()))
      work->on_success(std::move(report));
  }
  if (!mode.async) {
    work->wait(kNoTimeout);
  } else if (coalescing_.load()) {
    const std::scoped_lock lock(mutex_);
    coalesced_.push_back(work);
  }
  return work;
}

// Calls in a coalescing block start as usual; its Work stands for them all.
void Backend::startCoalescing() { coalescing_.store(true); }

Backend::Handle Backend::endCoalescing() {
  std::vector<c10::intrusive_ptr<TaskWork>> works;
  {
    const std::scoped_lock lock(mutex_);
    coalescing_.store(false);
    works.swap(coalesced_);
  }
  TaskWork::Tasks tasks;
  Tensors results;
  for (const auto& work : works) {
    std::ranges::copy(work->tasks(), std::back_inserter(tasks));
    std::ranges::copy(work->result(), std::back_inserter(results));
  }
  return hand_out(c10::make_intrusive<TaskWork>(rank_, c10d::OpType::COALESCED, sequence_.load(),
                                                std::move(tasks), std::move(results)),
                  true);
}

}  // namespace stretto::adapter
