#include "torch/backend.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/stable/c/shim.h>

#include <fstream>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "base/errors.h"
#include "base/system.h"
#include "torch/errors.h"
#include "torch/forwarder.h"
#include "torch/memory.h"
#include "torch/python_connect.h"
#include "torch/python_hooks.h"
#include "torch/store.h"

namespace stretto::adapter {
namespace {

// PyTorch's own intra-op threads. They are reached through its C API, so that the adapter need not
// be compiled with OpenMP.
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

// See python/stretto/_survive.py.
std::function<detail::ExitState(int)> read_statuses_from(const std::string& folder) {
  if (folder.empty()) return nullptr;
  return [folder](int rank) {
    int status = 0;
    std::ifstream(detail::cat(folder, "/", rank)) >> status;
    if (status == 0) return detail::ExitState::kRunning;
    return status < 0 ? detail::ExitState::kKilled : detail::ExitState::kError;
  };
}

}  // namespace

Backend::Backend(const Request& request)
    : Backend(guarded([&] { return join(request); }), request.traits,
              !request.global_ranks.empty()) {
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  if (!request.awaits_reconfigure) return;
  reconfiguration_ = {request.store, detail::random_id()};
  options_->enable_reconfigure = true;
  is_connected_.store(false);
  rank_ = request.rank;
  size_ = request.size;
#endif
}

Backend::Backend(std::shared_ptr<detail::Communicator> communicator, Traits traits,
                 bool has_global_ranks)
    : BackendOfRelease(communicator->rank(), communicator->size()),
      communicator_(std::move(communicator)),
      global_ranks_(communicator_->global_ranks()),
      traits_(std::move(traits)),
      has_global_ranks_(has_global_ranks),
      options_(c10::make_intrusive<Options>("stretto", communicator_->options().timeout)) {
  options_->group_name = communicator_->options().name;
  options_->global_ranks_in_group.assign(global_ranks_.begin(), global_ranks_.end());
  init();
}

std::shared_ptr<detail::Communicator> Backend::join(const Request& request) {
  const GroupOptions options = {
      .name = request.name, .timeout = request.timeout, .parallel = intra_op_threads()};
  const bool takes_cuda = request.traits.takes_cuda;
  if (request.awaits_reconfigure) {
    return join({.store = c10::make_intrusive<c10d::HashStore>(),
                 .size = 1,
                 .name = request.name,
                 .timeout = request.timeout});
  }
  // A subgroup is set up through the world, without the store. All ranks must choose the same
  // parent, and only the world is sure to exist on each of them.
  if (request.world) {
    request.world->check_connected();
    return request.world->communicator_->subgroup(request.global_ranks, options, takes_cuda);
  }
  std::vector<const detail::Communicator*> related;
  for (const auto& other : request.others) {
    if (other->has_global_ranks_) related.push_back(other->communicator_.get());
  }
  TorchStore store(*request.store);
  return detail::Communicator::join(
      {.rank = request.rank,
       .size = request.size,
       .options = options,
       .global_ranks = request.global_ranks,
       .own_network_address =
           [&](const std::string& peer) { return own_network_address(request.store, peer); },
       .state_at_launcher = read_statuses_from(request.statuses_folder),
       .bundled_ucx = request.traits.bundled_ucx,
       .takes_cuda = takes_cuda},
      store, connect_through_gloo(request.store, request.rank, request.size, request.timeout),
      related);
}

// PyTorch asks this backend and the Forwarder, in any order, for their parts of a new group. Both
// parts need the same Backend, so it is made for the first to ask, and kept for the second.
c10::intrusive_ptr<Backend> Backend::make_once_for_cpu_and_device(
    const std::string& name, const std::function<c10::intrusive_ptr<Backend>()>& make) {
  if (device_side_.load() == nullptr) return make();
  auto kept = std::exchange(unclaimed_, nullptr);
  if (kept && kept->options_->group_name == name && !kept->has_ended_.load()) return kept;
  return unclaimed_ = make();
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, rank_) == 0) return nullptr;
  check_connected();
  GroupOptions part_options = communicator_->options();
  part_options.name = options->group_name;
  part_options.timeout = options->timeout;
  return make_once_for_cpu_and_device(options->group_name, [&] {
    return c10::make_intrusive<Backend>(
        guarded([&] { return communicator_->subgroup(ranks, part_options, traits_.takes_cuda); }),
        traits_, has_global_ranks_);
  });
}

// The merged group is a world of its own, whose ranks meet through the store.
c10::intrusive_ptr<c10d::Backend> Backend::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const c10::intrusive_ptr<Options>& options,
                                                 const int& rank, const int& size) {
  return make_once_for_cpu_and_device(options->group_name, [&] {
    return c10::make_intrusive<Backend>(Request{.store = store,
                                                .rank = rank,
                                                .size = size,
                                                .name = options->group_name,
                                                .timeout = options->timeout,
                                                .traits = traits_});
  });
}

void Backend::abort() {
  has_ended_.store(true);
  if (!is_connected_.load()) return;
  const auto group = shared_communicator();
  if (Forwarder* const device_side = device_side_.load()) device_side->abort_device();
  group->abort();
}

void Backend::shutdown() {
  note_exception_being_handled();
  has_ended_.store(true);
  if (!is_connected_.load()) return;
  if (Forwarder* const device_side = device_side_.load()) device_side->shut_down_device();
  const auto group = shared_communicator();
  group->flush();
  group->close(detail::kClosingGrace);
}

void Backend::check_connected() const {
  TORCH_CHECK(is_connected_.load(),
              "this group was made with enable_reconfigure=True, so it is not initialized, and "
              "has no peers, until its first reconfigure");
}

// PyTorch sets the description, which is the name that users know, after the group is made.
detail::Communicator& Backend::communicator() {
  if (!named_.load(std::memory_order_acquire)) {
    const std::scoped_lock lock(mutex_);
    check_connected();
    const std::string& description = getGroupDesc();
    if (!named_.load() && !description.empty() && description != "undefined")
      communicator_->rename(description);
    named_.store(true);
  }
  return *communicator_;
}

std::shared_ptr<detail::Communicator> Backend::current_communicator() const {
  const std::scoped_lock lock(mutex_);
  return communicator_;
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  current_communicator()->set_timeout(detail::limit_from(timeout));
}

c10d::ErrorType Backend::getError() {
  const auto failure = current_communicator()->failure();
  if (!failure) return c10d::ErrorType::SUCCESS;
  if (failure->kind == ErrorKind::kTimeout) return c10d::ErrorType::TIMEOUT;
  return failure->kind == ErrorKind::kRankLost ? c10d::ErrorType::REMOTE_ERROR
                                               : c10d::ErrorType::COMM_ERROR;
}

void Backend::registerOnCompletionHook(
    std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) {
  Forwarder* const device_side = device_side_.load();
  TORCH_CHECK(device_side != nullptr, "only calls on a GPU have a completion hook");
  device_side->registerOnCompletionHook(std::move(hook));
}

// PyTorch gives only the device's index, which is negative for the CPU. It is also negative for a
// plain "cuda", to which allocateTensor gives ordinary memory.
bool Backend::supportsTensorAlloc(c10::DeviceIndex index) {
  Forwarder* const device_side = device_side_.load();
  return index < 0 || (device_side != nullptr && device_side->supportsTensorAlloc(index));
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  const c10::Device device = options.device();
  if (device.is_cpu()) return shared_empty({size}, c10::typeMetaToScalarType(options.dtype()));
  if (!device.has_index() || !supportsTensorAlloc(device.index()))
    return at::empty({size}, options);
  return device_side_.load()->allocateTensor(size, options);
}

std::shared_ptr<c10::Allocator> Backend::getMemAllocator() {
  return {&shared_allocator(), [](c10::Allocator*) {}};
}

}  // namespace stretto::adapter
