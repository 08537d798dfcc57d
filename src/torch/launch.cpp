// How a planned call is started, profiled and coalesced.

#include "base/errors.h"
#include "record/annotation.h"
#include "torch/backend.h"

namespace stretto::adapter {

Backend::Handle Backend::launch(Plan& plan, c10d::OpType type, Mode mode) {
  plan.validate(rank_, size_);
  if (mode.timeout.count() > 0) plan.set_timeout(detail::limit_from(mode.timeout));
  if (!recorded_ && !at::hasCallbacks()) return dispatch(plan, type, mode.async);
  using enum Plan::Use;
  const detail::Annotated annotated({{}, plan.first_shape(kRead), plan.first_shape(kWrite)});
  if (!at::hasCallbacks() || plan.calls().empty()) return dispatch(plan, type, mode.async);
  return profiled({type, mode.async, plan.calls(), plan.tensors(kRead), plan.tensors(kWrite)},
                  [&] { return dispatch(plan, type, mode.async); });
}

Backend::Handle Backend::profiled(const Parameters& parameters,
                                  const std::function<Handle()>& start) {
  const bool transfer = is_transfer(parameters.calls[0].signature.op);
  const std::string name = getGroupUid().empty() ? options_->group_name : getGroupUid();
  const auto profile = std::make_shared<Profile>(
      ProfiledGroup{asked_as_, name, getGroupDesc(), global_ranks_, rank_},
      (transfer ? transfers_ : sequence_).load() + 1, transfer);
  Handle work;
  profile->around_issue(parameters, [&] { work = start(); });
  if (work) {
    static_cast<TaskWork&>(*work).set_profile(profile);
  } else {
    profile->end_span();
    profile->around_wait([] {});
  }
  return work;
}

Backend::Handle Backend::dispatch(Plan& plan, c10d::OpType type, bool async) {
  if (plan.device().is_cuda()) {
    if (!cuda_)
      detail::reject(name_of(plan.op()), ": this group takes only tensors on the CPU, not on ",
                     plan.device());
    communicator();
    return add_to_coalesced(
        cuda_->run(plan, type, ++(is_transfer(plan.op()) ? transfers_ : sequence_), async));
  }
  if (const detail::Call* call = plan.plain_call(); call != nullptr && !async) {
    sequence_.fetch_add(1, std::memory_order_relaxed);
    communicator().run(*call);
    return nullptr;
  }
  const detail::Op op = plan.op();
  Tensors results = plan.results();
  return submit(kind_of(op), std::move(plan).into_call_sequence(), std::move(results), type, async);
}

Backend::Handle Backend::submit(detail::TaskKind kind,
                                std::unique_ptr<detail::CallSequence> call_sequence,
                                Tensors results, c10d::OpType type, bool async) {
  const std::uint64_t sequence = ++(kind == detail::TaskKind::kTransfer ? transfers_ : sequence_);
  auto task = communicator().submit(kind, std::move(call_sequence));
  if (!async) {
    task->wait();
    return nullptr;
  }
  return add_to_coalesced(c10::make_intrusive<TaskWork>(
      rank_, type, sequence, TaskWork::Tasks{std::move(task)}, std::move(results)));
}

Backend::Handle Backend::add_to_coalesced(c10::intrusive_ptr<TaskWork> work) {
  if (work && coalescing_.load()) {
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
  std::vector<OnDevice> on_device;
  for (const auto& work : works) {
    std::ranges::copy(work->on_device(), std::back_inserter(on_device));
    std::ranges::copy(work->tasks(), std::back_inserter(tasks));
    std::ranges::copy(work->result(), std::back_inserter(results));
  }
  return c10::make_intrusive<TaskWork>(rank_, c10d::OpType::COALESCED, sequence_.load(),
                                       std::move(tasks), std::move(results), std::move(on_device));
}

}  // namespace stretto::adapter
