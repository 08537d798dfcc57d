#include "torch/forwarded_group.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/system.h"
#include "base/text.h"
#include "comm/process.h"
#include "record/annotation.h"
#include "torch/sites.h"

namespace stretto::adapter {
namespace {

// After an error on the device, the watcher gets this long to find a more telling cause.
constexpr detail::Duration kTimeToExplain = std::chrono::seconds(2);
constexpr detail::Duration kTimeToAbort = std::chrono::seconds(60);
constexpr detail::Duration kTimeToReturn = std::chrono::seconds(5);

// NCCL's communicators can block each other while they abort, so each gets a thread. The backend is
// never destroyed, because its destructor could wait for the work that has failed.
std::shared_future<void> abort_in_background(c10::intrusive_ptr<c10d::Backend> backend) {
  const auto task =
      std::make_shared<std::packaged_task<void()>>([inner = backend.release()] { inner->abort(); });
  std::shared_future<void> end = task->get_future();
  detail::start_thread("stretto-abort", [task] { (*task)(); }).detach();
  return end;
}

// Before 2.14, a backend that keeps no error throws instead.
bool has_reported_error(c10d::Backend& backend) {
  try {
    return backend.getError() != c10d::ErrorType::SUCCESS;
  } catch (const c10::Error&) {
    return false;
  }
}

}  // namespace

std::function<std::uint64_t()> start_sum(detail::Communicator& group, const std::string& stream,
                                         std::uint64_t own) {
  const detail::Annotated hidden({.hidden = true});
  const detail::OnStream aside(detail::intern_stream(stream));
  const auto value = std::make_shared<std::uint64_t>(own);
  const auto buffer = detail::BufferList::single(value.get(), 1);
  const detail::Call call({detail::Op::kAllReduce, DType::kUInt64}, buffer, buffer);
  call.site = origin_of_call().site;
  const auto task = group.submit(detail::TaskKind::kCollective,
                                 std::make_unique<detail::SingleCall>(call, group.size(), value));
  return [task, value] {
    task->wait();
    return *value;
  };
}

void forbid_success_after(const std::string& failure) {
  detail::forbid_success("a group with calls on a device has failed: " +
                         failure.substr(0, failure.find('\n')));
}

ForwardedGroup::Parts ForwardedGroup::parts() {
  const std::scoped_lock lock(mutex_);
  return parts_;
}

void ForwardedGroup::add(const Parts& parts) {
  const std::scoped_lock lock(mutex_);
  if (parts.observer) parts_.observer = parts.observer;
  if (parts.inner) parts_.inner = parts.inner;
  if (parts.kernel) parts_.kernel = parts.kernel;
  if (parts.device) parts_.device = parts.device;
}

std::optional<detail::Failure> ForwardedGroup::notice_failure() {
  const std::scoped_lock lock(mutex_);
  if (failure_) return failure_;
  // `is_closed_` is set before the communicator is closed, so it must be read after the failure.
  std::optional<detail::Failure> failure = communicator_->failure();
  if (!failure || is_closed_.load()) return std::nullopt;
  failure_ = std::move(failure);
  if (parts_.observer) forbid_success_after(failure_->text);
  // The calls that a peer's abort leaves unfinished must not fail the other groups.
  if (parts_.observer && failure_->kind == ErrorKind::kAborted) parts_.observer->retire();
  if (parts_.kernel) parts_.kernel->abort();
  if (parts_.inner) abort_ = abort_in_background(parts_.inner);
  return failure_;
}

void ForwardedGroup::close() {
  is_closed_.store(true);
  if (const auto observer = parts().observer) observer->retire();
}

void ForwardedGroup::check() {
  if (const auto found = notice_failure()) throw found->error();
  const auto kernel = parts().kernel;
  if (const auto error = kernel ? kernel->error() : std::nullopt) fail_unless_explained(*error);
}

void ForwardedGroup::check_is_usable() {
  check();
  if (const auto ended = is_closed_.load() ? communicator_->failure() : std::nullopt)
    throw ended->error();
}

void ForwardedGroup::fail_after(const std::exception& error) {
  const auto* const of_torch = dynamic_cast<const c10::Error*>(&error);
  fail_unless_explained(
      {ErrorKind::kSystem,
       detail::cat("got an error from its device's backend: ",
                   of_torch != nullptr ? of_torch->what_without_backtrace() : error.what())});
}

void ForwardedGroup::fail_unless_explained(const Error& own_error) {
  for (detail::Stopwatch waited; !communicator_->failure() && waited.elapsed() < kTimeToExplain;)
    std::this_thread::sleep_for(detail::kTick / 5);
  fail(own_error);
  const auto found = notice_failure();
  throw found ? found->error() : own_error;
}

void ForwardedGroup::fail(const Error& own_error) {
  const int rank = communicator_->global_ranks()[communicator_->rank()];
  communicator_->fail(own_error.kind(), {rank},
                      detail::cat(communicator_->label(), ": rank ", rank, " ", own_error.what()));
}

std::optional<Error> ForwardedGroup::error_on_device() {
  const auto [observer, inner, kernel, device] = parts();
  if (auto error = kernel ? kernel->error() : std::nullopt) return error;
  if (!observer || !inner) return std::nullopt;
  if (const std::string call = observer->first_failed_call(); !call.empty())
    return Error(ErrorKind::kSystem, "saw its device's backend fail in " + call);
  if (has_reported_error(*inner)) return Error(ErrorKind::kSystem, "saw its device's backend fail");
  return std::nullopt;
}

void ForwardedGroup::end_process_if_stuck() {
  if (!since_failure_) since_failure_.emplace();
  const detail::Duration waited = since_failure_->elapsed();
  const bool is_aborting = !wait_for_abort({});
  const bool is_stuck =
      is_aborting ? waited > kTimeToAbort : threads_inside_.load() > 0 && waited > kTimeToReturn;
  if (!is_stuck) return;
  detail::warn("the device's backend is stuck, and cannot be aborted");
  detail::final_exit_status(0);  // It prints the failure.
  detail::end_stuck_process();
}

void ForwardedGroup::poll() {
  if (notice_failure()) return end_process_if_stuck();
  if (is_closed_.load()) return;
  const std::optional<Error> error = error_on_device();
  if (!error) return since_error_.reset();
  if (!since_error_) since_error_.emplace();
  // This waits longer than fail_unless_explained, because a thread that has caught the backend's
  // exception has a better message.
  if (since_error_->elapsed() < kTimeToExplain + detail::kClosingGrace) return;
  fail(*error);
  if (const auto found = notice_failure()) detail::warn(found->text);
}

bool ForwardedGroup::wait_for_abort(detail::Duration limit) {
  std::unique_lock lock(mutex_);
  const std::shared_future<void> abort = abort_;
  lock.unlock();
  return !abort.valid() || abort.wait_for(limit) == std::future_status::ready;
}

void ForwardedGroup::wait_until_aborted() { wait_for_abort(kTimeToAbort); }

}  // namespace stretto::adapter
