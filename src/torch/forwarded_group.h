#pragma once

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/stopwatch.h"
#include "comm/communicator.h"
#include "torch/kernel_calls.h"
#include "torch/observer.h"

namespace stretto::adapter {

// The state of a group's calls on the device, and what happens to them when the group fails. The
// Forwarder, its works and the DeviceWatch share it, and any thread may use it.
//
// The group has one failure, which its Communicator keeps, so it fails the calls on the CPU too. If
// the group has had calls on the device, these are then aborted. Their streams go on with undefined
// data, and the program may never make another call that could tell it. So from then on the process
// cannot exit with the status 0.
class ForwardedGroup {
 public:
  explicit ForwardedGroup(std::shared_ptr<detail::Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  detail::Communicator& communicator() const { return *communicator_; }

  // These are null until they are first needed. A group with an observer has had calls.
  struct Parts {
    std::shared_ptr<Observer> observer = {};
    c10::intrusive_ptr<c10d::Backend> inner = {};
    std::shared_ptr<KernelCalls> kernel = {};
    std::optional<c10::Device> device = {};  // That of the first call.
  };
  Parts parts();
  // Adds those that are not null.
  void add(const Parts& parts);

  // Returns the group's failure, if it came before `close`. The first call that finds one aborts
  // the work on the device, and settles the exit status.
  std::optional<detail::Failure> notice_failure();
  // Throws that failure. An error of the kernel becomes one.
  void check();
  // The same, for a new call, which is also refused after `close`.
  void check_is_usable();
  // The inner backend has thrown this. The watcher gets a moment to find the cause, and the group
  // then fails with that cause, or else with these words.
  [[noreturn]] void fail_after(const std::exception& error);
  // For the watcher's thread: fails the group for an error on the device that no thread of the
  // program's has met. It also ends the process if the abort does not free the program's threads,
  // as when NCCL is still connecting.
  void poll();

  // Runs a call of the inner backend that may block.
  template <class Body>
  auto inside_inner(const Body& body) {
    ++threads_inside_;
    const auto leave = c10::make_scope_exit([this] { --threads_inside_; });
    return body();
  }

  // Waits a while for the abort that a failure has started.
  void wait_until_aborted();
  // Marks the group as ended on purpose. From then on, neither a failure of the communicator nor an
  // unfinished call counts as a failure on the device.
  void close();

  // See DeviceWatch::compare_calls.
  std::atomic<std::uint64_t> last_checksum = 0;

 private:
  std::optional<Error> error_on_device();
  bool wait_for_abort(detail::Duration limit);
  void end_process_if_stuck();
  void fail(const Error& own_error);
  [[noreturn]] void fail_unless_explained(const Error& own_error);

  std::shared_ptr<detail::Communicator> communicator_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<int> threads_inside_ = 0;
  // Only `poll` uses these two.
  std::optional<detail::Stopwatch> since_error_;
  std::optional<detail::Stopwatch> since_failure_;

  std::mutex mutex_;
  Parts parts_;
  std::optional<detail::Failure> failure_;
  std::shared_future<void> abort_;
};

// Starts a sum over the group's ranks on the host, and returns a function that waits for it. It is
// on the named stream, so that the ranks need not order it alike among the program's calls on the
// CPU.
std::function<std::uint64_t()> start_sum(detail::Communicator& group, const std::string& stream,
                                         std::uint64_t own);

// Makes the process exit with the status 1 in place of 0, and say this cause.
void forbid_success_after(const std::string& failure);

}  // namespace stretto::adapter
