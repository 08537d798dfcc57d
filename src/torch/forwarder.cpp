// The life of a Forwarder, and of the parts that it makes when they are first needed.
#include "torch/forwarder.h"

#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "base/text.h"
#include "comm/process.h"
#include "torch/errors.h"
#include "torch/python_devices.h"

namespace stretto::adapter {
namespace {

using detail::cuda::AllReduceKernel;

// The watcher must time out first. It names the absent rank, whereas NCCL's watchdog just ends the
// process.
std::chrono::milliseconds timeout_for_inner(const detail::Communicator& group) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(group.timeout()) +
         std::chrono::seconds(10);
}

// Each reason is printed once in a process.
void say_why_kernel_cannot_serve(const detail::Communicator& group, const at::Tensor& tensor,
                                 const std::string& obstacle) {
  static auto& mutex = *new std::mutex;
  static auto& said = *new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  if (group.rank() != 0 || !said.insert(obstacle).second) return;
  detail::warn(detail::cat("STRETTO_CUDA_KERNELS is set, but NCCL serves an all_reduce of ",
                           detail::name_of(dtype_of(tensor)), "[", tensor.numel(), "] in ",
                           group.label(), " in place of the kernel: ", obstacle));
}

}  // namespace

Forwarder::Forwarder(Request request)
    : ForwarderBase(request.host->getRank(), request.host->getSize()),
      host_(std::move(request.host)),
      store_(std::move(request.store)),
      options_(std::move(request.options)),
      device_(request.device),
      group_(std::make_shared<ForwardedGroup>(host_->current_communicator())),
      watch_(std::move(request.watch)) {
  if (!watch_) watch_ = guarded([&] { return DeviceWatch::make(group_->communicator()); });
  if (request.inner) adopt(request.inner);
  watch_->add(*group_);
  host_->set_device_side(this);
  init();
}

Forwarder::~Forwarder() {
  host_->set_device_side(nullptr);
  leave_watch();
}

// No lock is held while a backend is made, since that takes the GIL. Of two threads that have both
// made one, the first wins.
c10d::Backend& Forwarder::adopt(const c10::intrusive_ptr<c10d::Backend>& inner) {
  const std::scoped_lock lock(changes_mutex_);
  if (const auto first = inner_if_made()) return *first;
  group_->add({.inner = inner});
  inner->setTimeout(timeout_for_inner(group_->communicator()));
  for (const auto& change : std::exchange(pending_changes_, {})) change(*inner);
  return *inner;
}

void Forwarder::configure(std::function<void(c10d::Backend&)> change) {
  std::unique_lock lock(changes_mutex_);
  const auto inner = inner_if_made();
  if (!inner) return pending_changes_.push_back(std::move(change));
  lock.unlock();
  change(*inner);
}

c10d::Backend& Forwarder::inner() {
  if (const auto made = inner_if_made()) return *made;
  return inner_on(current_device(device_.type()));
}

c10d::Backend& Forwarder::inner_on(c10::Device device, bool are_all_here) {
  if (const auto made = inner_if_made()) return *made;
  const auto of_host = host_->getBackendOptions();
  const auto inner =
      make_inner_backend({.store = c10::make_intrusive<c10d::PrefixStore>("device", store_),
                          .rank = rank_,
                          .global_ranks = group_->communicator().global_ranks(),
                          .name = of_host->group_name,
                          .timeout = of_host->timeout,
                          .options = options_,
                          .device = device,
                          .are_all_here = are_all_here});
  inner->setGroupDesc(getGroupDesc());
  return adopt(inner);
}

// PyTorch sets the description, which is the name that users know, after the group is made.
std::shared_ptr<Observer> Forwarder::observer_on(c10::Device device) {
  std::call_once(observer_made_, [&] {
    if (host_->getGroupDesc().empty()) host_->setGroupDesc(getGroupDesc());
    const auto communicator = host_->shared_communicator();
    if (const auto inner = inner_if_made()) inner->setGroupDesc(getGroupDesc());
    detail::watch::ChannelInfo info = {.name = communicator->name(),
                                       .device = c10::DeviceTypeName(device_.type(), true),
                                       .ranks = communicator->global_ranks(),
                                       .timeout = communicator->timeout(),
                                       .is_stream_ordered = !device_.is_cpu()};
    group_->add({.observer = std::make_shared<Observer>(
                     watch_->ends(), std::to_string(communicator->id()), std::move(info)),
                 .device = device});
  });
  return group_->parts().observer;
}

// In a release whose streams cannot tell whether they are capturing, the CUDA driver is asked.
bool Forwarder::is_capturing(c10::Stream stream) {
  if (const std::optional<bool> known = says_it_is_capturing(stream)) return *known;
  std::call_once(driver_opened_, [&] {
    try {
      driver_ = open_device(stream.device());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): ROCm has no such driver.
    }
  });
  return driver_ && driver_->capture_of(stream.native_handle()) != 0;
}

std::string Forwarder::set_up_kernel(c10::Device device) {
  const std::scoped_lock lock(kernel_mutex_);
  if (obstacle_to_kernel_) return *obstacle_to_kernel_;
  if (const auto stream = current_stream_of(device); stream && is_capturing(*stream))
    return "it cannot be set up in a graph's capture, so run one all_reduce before";
  const auto kernel = std::make_shared<const AllReduceKernel>(group_->communicator(),
                                                              [&] { return open_device(device); });
  if (kernel->obstacle().empty())
    group_->add({.kernel = std::make_shared<KernelCalls>(kernel, rank_, device)});
  return obstacle_to_kernel_.emplace(kernel->obstacle());
}

KernelCalls* Forwarder::kernel_for(const at::Tensor& tensor) {
  using enum DeviceWatch::KernelSetting;
  const bool is_a_candidate = size_ > 1 && !block_ && tensor.layout() == at::kStrided;
  if (watch_->kernel_setting() == kOnNone || !is_a_candidate) return nullptr;
  std::string obstacle = watch_->kernel_setting() == kOnSome
                             ? "it must be set on all ranks"
                             : AllReduceKernel::obstacle_to(dtype_of(tensor), tensor.numel());
  if (obstacle.empty()) obstacle = set_up_kernel(tensor.device());
  if (obstacle.empty()) return group_->parts().kernel.get();
  say_why_kernel_cannot_serve(group_->communicator(), tensor, obstacle);
  return nullptr;
}

void Forwarder::eagerConnectSingleDevice(at::Device device) {
  c10d::Backend& inner = inner_on(device);
  inner.setGroupDesc(getGroupDesc());
  inner.eagerConnectSingleDevice(device);
  // A graph can then be captured with no call before it, as under NCCL.
  if (watch_->kernel_setting() == DeviceWatch::KernelSetting::kOnAll && size_ > 1)
    guarded([&] { set_up_kernel(device); });
}

c10::intrusive_ptr<c10d::Backend::Options> Forwarder::getBackendOptions() {
  if (const auto inner = inner_if_made()) return inner->getBackendOptions();
  return options_ ? options_ : host_->getBackendOptions();
}

void Forwarder::setGroupUid(const std::string& uid) {
  c10d::Backend::setGroupUid(uid);
  configure([uid](c10d::Backend& inner) { inner.setGroupUid(uid); });
}

void Forwarder::setTimeout(std::chrono::milliseconds timeout) {
  host_->setTimeout(timeout);
  if (const auto inner = inner_if_made())
    inner->setTimeout(timeout_for_inner(group_->communicator()));
}

uint64_t Forwarder::getSequenceNumberForGroup() {
  const auto inner = inner_if_made();
  return inner ? inner->getSequenceNumberForGroup() : 0;
}

void Forwarder::enableCollectivesTiming() {
  configure([](c10d::Backend& inner) { inner.enableCollectivesTiming(); });
}

void Forwarder::registerOnCompletionHook(
    std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) {
  configure([hook = std::move(hook)](c10d::Backend& inner) mutable {
    inner.registerOnCompletionHook(std::move(hook));
  });
}

void Forwarder::waitForPendingWorks() {
  if (const auto inner = inner_if_made()) inner->waitForPendingWorks();
}

bool Forwarder::supportsTensorAlloc(c10::DeviceIndex index) {
  return (index < 0 ? inner() : inner_on({device_.type(), index})).supportsTensorAlloc(index);
}

at::Tensor Forwarder::allocateTensor(long size, at::TensorOptions options) {
  return (options.device().has_index() ? inner_on(options.device()) : inner())
      .allocateTensor(size, options);
}

bool Forwarder::supportsSplitting() const {
  return !device_.has_index() || inner_if_made()->supportsSplitting();
}

// Only in a bound group is the inner backend sure to exist on every rank. The groups split from any
// other group make their own.
c10::intrusive_ptr<c10d::Backend> Forwarder::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                   const std::vector<int>& ranks,
                                                   const c10::intrusive_ptr<Options>& options) {
  const auto host = host_->split(store, ranks, options);
  const auto part = device_.has_index() ? inner().split(store, ranks, options) : nullptr;
  if (!host) return nullptr;
  return c10::make_intrusive<Forwarder>(
      Request{c10::static_intrusive_pointer_cast<adapter::Backend>(host), store, device_, part,
              options, watch_});
}

c10::intrusive_ptr<c10d::Backend> Forwarder::merge(const c10::intrusive_ptr<c10d::Store>& store,
                                                   const c10::intrusive_ptr<Options>& options,
                                                   const int& rank, const int& size) {
  const auto host = host_->merge(store, options, rank, size);
  return c10::make_intrusive<Forwarder>(
      Request{.host = c10::static_intrusive_pointer_cast<adapter::Backend>(host),
              .store = store,
              .device = device_.type(),
              .options = options});
}

void Forwarder::leave_watch() {
  if (!has_left_watch_.exchange(true)) watch_->remove(*group_);
}

// The program's own abort is no failure, even if it has already heard of a peer's.
void Forwarder::abort_device() {
  const std::optional<detail::Failure> failure = group_->notice_failure();
  group_->close();
  if (failure && failure->kind == ErrorKind::kAborted) detail::allow_success();
  if (!failure) {
    // The peers must hear of it first, since NCCL's abort may wait for theirs.
    group_->communicator().abort();
    if (const auto kernel = group_->parts().kernel) kernel->abort();
    if (const auto inner = inner_if_made()) inner->abort();
  }
  group_->wait_until_aborted();
  leave_watch();
}

// The watcher goes on meanwhile, and aborts work that cannot end.
void Forwarder::shut_down_device() {
  if (has_left_watch_.load()) return;
  if (const auto kernel = group_->parts().kernel) kernel->synchronize();
  if (const auto inner = inner_if_made(); inner && !group_->communicator().failure()) {
    try {
      group_->inside_inner([&] { inner->shutdown(); });
    } catch (const std::exception&) {
      if (!group_->notice_failure()) throw;
    }
  }
  leave_watch();
  group_->notice_failure();
  group_->close();
  group_->wait_until_aborted();
}

}  // namespace stretto::adapter
