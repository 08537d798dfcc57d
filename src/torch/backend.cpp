#include "torch/backend.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include "base/errors.h"
#include "torch/errors.h"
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

}  // namespace

Backend::Backend(const Request& request)
    : Backend(guarded([&] { return join(request); }), request.takes_cuda) {
  is_world_ = request.global_ranks.empty();
  asked_as_ = request.asked_as;
}

Backend::Backend(std::shared_ptr<detail::Communicator> communicator, bool takes_cuda)
    : c10d::Backend(communicator->rank(), communicator->size()),
      communicator_(std::move(communicator)),
      global_ranks_(communicator_->global_ranks()),
      options_(c10::make_intrusive<Options>("stretto", communicator_->options().timeout)) {
  options_->group_name = communicator_->options().name;
  options_->global_ranks_in_group.assign(global_ranks_.begin(), global_ranks_.end());
  if (takes_cuda) cuda_ = guarded([&] { return std::make_unique<CudaCalls>(*communicator_); });
  init();
}

std::shared_ptr<detail::Communicator> Backend::join(const Request& request) {
  const GroupOptions options = {
      .name = request.name, .timeout = request.timeout, .parallel = intra_op_threads()};
  std::vector<const detail::Communicator*> related;
  for (const auto& other : request.others) {
    // Only the world is sure to be alive on every rank, so that all of them do without the store.
    if (other->is_world_) return other->communicator_->subgroup(request.global_ranks, options);
    related.push_back(other->communicator_.get());
  }
  TorchStore store(*request.store);
  return detail::Communicator::join(
      {request.rank, request.size, options, request.global_ranks, request.own_network_address,
       /*prefers_ucx=*/true, request.bundled_ucx},
      store, request.connect, related);
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, rank_) == 0) return nullptr;
  GroupOptions part_options = communicator_->options();
  part_options.name = options->group_name;
  part_options.timeout = options->timeout;
  auto part = c10::make_intrusive<Backend>(
      guarded([&] { return communicator_->subgroup(ranks, part_options); }), cuda_ != nullptr);
  part->asked_as_ = asked_as_;
  return part;
}

void Backend::abort() {
  communicator().abort();
  if (cuda_) cuda_->control_group().abort();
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
      if (cuda_) cuda_->control_group().rename(description + " (CUDA)");
    }
    named_.store(true);
  }
  return *communicator_;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  communicator_->set_timeout(detail::limit_from(timeout));
  if (cuda_) cuda_->control_group().set_timeout(detail::limit_from(timeout));
}

c10d::ErrorType Backend::getError() {
  auto failure = communicator_->failure();
  if (!failure && cuda_) failure = cuda_->control_group().failure();
  if (!failure) return c10d::ErrorType::SUCCESS;
  if (failure->kind == ErrorKind::kTimeout) return c10d::ErrorType::TIMEOUT;
  return failure->kind == ErrorKind::kRankLost ? c10d::ErrorType::REMOTE_ERROR
                                               : c10d::ErrorType::COMM_ERROR;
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
