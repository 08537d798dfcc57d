#include "torch/backend.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <numeric>

#include "base/errors.h"
#include "group/assembly.h"
#include "runtime/annotation.h"
#include "torch/errors.h"
#include "torch/gloo_fabric.h"
#include "torch/memory.h"

namespace stretto::adapter {
namespace {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10d::Store& store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override { store_.set(key, value); }
  std::optional<std::string> get(const std::string& key) override {
    return store_.check({key}) ? std::optional(store_.get_to_str(key)) : std::nullopt;
  }

 private:
  c10d::Store& store_;
};

// PyTorch's own intra-op threads. Its C entrance needs no OpenMP on our side.
Parallel intra_op_threads() {
  using Body = const std::function<void(int)>;
  const auto run = [](int count, Body& body) {
    const auto range = [](int64_t begin, int64_t end, void* context) {
      for (int64_t i = begin; i < end; ++i) (*static_cast<Body*>(context))(static_cast<int>(i));
    };
    TORCH_CHECK(
        torch_parallel_for(0, count, 1, range, const_cast<std::function<void(int)>*>(&body)) == 0,
        "PyTorch's parallel_for failed");
  };
  return {.threads = [] { return at::in_parallel_region() ? 1 : at::get_num_threads(); },
          .run = run};
}

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

Backend::Backend(const Request& request)
    : Backend(setup_for(request, TorchStore(*request.store)), request.takes_cuda) {
  is_world_ = request.global_ranks.empty();
  asked_as_ = request.asked_as;
}

Backend::Backend(const detail::Setup& setup, bool takes_cuda)
    : c10d::Backend(setup.rank, setup.size),
      communicator_(guarded([&] { return detail::join(setup); })),
      global_ranks_(setup.global_ranks),
      options_(c10::make_intrusive<Options>("stretto", setup.options.timeout)) {
  options_->group_name = setup.options.name;
  options_->global_ranks_in_group.assign(global_ranks_.begin(), global_ranks_.end());
  if (takes_cuda) cuda_ = guarded([&] { return std::make_unique<CudaCalls>(*communicator_); });
  init();
}

// The store is a temporary that lasts until the group has been made.
detail::Setup Backend::setup_for(const Request& request, Store&& store) {
  detail::Setup setup = {
      .rank = request.rank,
      .size = request.size,
      .options = {.name = request.name, .timeout = request.timeout, .parallel = intra_op_threads()},
      .store = &store,
      .global_ranks =
          request.global_ranks.empty() ? all_ranks(request.size) : request.global_ranks};
  setup.known.resize(request.size);
  setup.connect = [&request](const std::string& key) {
    return gloo_fabric([&] { return request.connect(key); });
  };
  for (const auto& other : request.others) {
    // Only the world is sure to be alive on every rank, so that all of them do without the store.
    if (other->is_world_) {
      detail::Setup part = other->communicator_->subgroup(setup.global_ranks);
      part.options = setup.options;
      return part;
    }
    const detail::Setup theirs = other->communicator_->whole();
    for (int rank = 0; rank < request.size; ++rank) {
      const auto found = std::ranges::find(theirs.global_ranks, setup.global_ranks[rank]);
      if (found == theirs.global_ranks.end()) continue;
      setup.known[rank] = theirs.known[found - theirs.global_ranks.begin()];
    }
  }
  return setup;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, rank_) == 0) return nullptr;
  detail::Setup setup = guarded([&] { return communicator_->subgroup(ranks); });
  setup.options.name = options->group_name;
  setup.options.timeout = options->timeout;
  return c10::make_intrusive<Backend>(setup, cuda_ != nullptr);
}

void Backend::abort() {
  communicator().abort();
  if (cuda_) cuda_->headers().abort();
}

void Backend::shutdown() {
  if (cuda_) cuda_->close();
  communicator().flush();
  communicator().close(detail::kClosingGrace);
}

// PyTorch sets the description, which is the name that users know, after the group is made.
detail::Communicator& Backend::communicator() {
  if (!named_.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(mutex_);
    const std::string& description = getGroupDesc();
    if (!named_.load() && !description.empty() && description != "undefined") {
      communicator_->rename(description);
      if (cuda_) cuda_->headers().rename(description + " (CUDA)");
    }
    named_.store(true);
  }
  return *communicator_;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  communicator_->set_timeout(detail::limit_from(timeout));
  if (cuda_) cuda_->headers().set_timeout(detail::limit_from(timeout));
}

c10d::ErrorType Backend::getError() {
  auto failure = communicator_->failure();
  if (!failure && cuda_) failure = cuda_->headers().failure();
  if (!failure) return c10d::ErrorType::SUCCESS;
  if (failure->kind() == ErrorKind::kTimeout) return c10d::ErrorType::TIMEOUT;
  return failure->kind() == ErrorKind::kRankLost ? c10d::ErrorType::REMOTE_ERROR
                                                 : c10d::ErrorType::COMM_ERROR;
}

Backend::Handle Backend::launch(Plan& plan, c10d::OpType type, Mode mode) {
  plan.validate(rank_, size_);
  if (mode.timeout.count() > 0) plan.set_timeout(detail::limit_from(mode.timeout));
  if (!recorded_ && !at::hasCallbacks()) return run(plan, type, mode.async);
  using enum Plan::Use;
  const detail::Annotated annotated({{}, plan.first_shape(kRead), plan.first_shape(kWrite)});
  if (!at::hasCallbacks() || plan.calls().empty()) return run(plan, type, mode.async);
  return profiled({type, mode.async, plan.calls(), plan.tensors(kRead), plan.tensors(kWrite)},
                  [&] { return run(plan, type, mode.async); });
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

Backend::Handle Backend::run(Plan& plan, c10d::OpType type, bool async) {
  if (plan.device().is_cuda()) {
    if (!cuda_)
      detail::reject(name_of(plan.op()), ": this group takes only tensors on the CPU, not on ",
                     plan.device());
    communicator();
    return noted(
        cuda_->run(plan, type, ++(is_transfer(plan.op()) ? transfers_ : sequence_), async));
  }
  if (const detail::Call* call = plan.plain_call(); call != nullptr && !async) {
    sequence_.fetch_add(1, std::memory_order_relaxed);
    communicator().run(*call);
    return nullptr;
  }
  const auto kind =
      is_transfer(plan.op()) ? detail::TaskKind::kTransfer : detail::TaskKind::kCollective;
  Tensors results = plan.results();
  return submit(kind, std::move(plan).into_job(), std::move(results), type, async);
}

Backend::Handle Backend::submit(detail::TaskKind kind, std::unique_ptr<detail::Job> job,
                                Tensors results, c10d::OpType type, bool async) {
  const std::uint64_t sequence = ++(kind == detail::TaskKind::kTransfer ? transfers_ : sequence_);
  auto task = communicator().submit(kind, std::move(job));
  if (!async) {
    task->wait();
    return nullptr;
  }
  return noted(c10::make_intrusive<TaskWork>(rank_, type, sequence,
                                             TaskWork::Tasks{std::move(task)}, std::move(results)));
}

Backend::Handle Backend::noted(c10::intrusive_ptr<TaskWork> work) {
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

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  TORCH_CHECK_VALUE(options.device().is_cpu(), "Stretto allocates only on the CPU, not on ",
                    options.device());
  return shared_empty({size}, c10::typeMetaToScalarType(options.dtype()));
}

std::shared_ptr<c10::Allocator> Backend::getMemAllocator() {
  return {&shared_allocator(), [](c10::Allocator*) {}};
}

}  // namespace stretto::adapter
