#include "torch/device_watch.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <utility>
#include <vector>

#include "base/numbers.h"
#include "base/settings.h"
#include "comm/process.h"
#include "torch/device_streams.h"
#include "torch/errors.h"
#include "torch/per_process.h"
#include "torch/watch.h"

namespace stretto::adapter {
namespace {

using detail::watch::Watcher;

struct AllDeviceWatches {
  std::mutex mutex;
  std::vector<std::weak_ptr<DeviceWatch>> watches;
};

// Work::wait does not block the host, so a program can reach its end while its peers still need
// its device. The device may also hold a receive whose send never comes, hence the limit.
void let_devices_finish(const std::vector<ForwardedGroup::Parts>& groups) {
  constexpr detail::Duration kLimit = std::chrono::seconds(10);
  detail::Stopwatch waited;
  for (const auto& [observer, inner, kernel, device] : groups) {
    if (kernel) kernel->synchronize();
    const auto stream = device ? current_stream_of(*device) : std::nullopt;
    if (!stream) continue;
    const c10::Event end = event_after(*stream);
    while (!end.query() && waited.elapsed() < kLimit)
      std::this_thread::sleep_for(detail::kTick / 25);
  }
}

}  // namespace

// The groups of a DeviceWatch. They are used only under the mutex and through plain pointers, so
// that no group's destructor ever runs on the watcher's thread.
class DeviceWatch::Groups {
 public:
  void add(ForwardedGroup& group) {
    const std::scoped_lock lock(mutex_);
    groups_.push_back(&group);
  }
  bool is_only(ForwardedGroup& group) {
    const std::scoped_lock lock(mutex_);
    return groups_ == std::vector{&group};
  }
  void remove(ForwardedGroup& group) {
    const std::scoped_lock lock(mutex_);
    std::erase(groups_, &group);
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    for (ForwardedGroup* group : groups_) group->close();
  }

  void poll() {
    const std::scoped_lock lock(mutex_);
    for (ForwardedGroup* group : groups_) group->poll();
    for (ForwardedGroup* group : groups_) {
      const auto failure = group->notice_failure();
      if (!failure || failure->kind == ErrorKind::kAborted || !group->parts().observer) continue;
      return fail_all_locked(failure->kind, failure->global_ranks, failure->text);
    }
  }

  std::vector<ForwardedGroup::Parts> parts() {
    std::vector<ForwardedGroup::Parts> found;
    const std::scoped_lock lock(mutex_);
    found.reserve(groups_.size());
    for (ForwardedGroup* group : groups_) found.push_back(group->parts());
    return found;
  }

  void fail_all(const detail::watch::Report& report) {
    const std::scoped_lock lock(mutex_);
    fail_all_locked(report.kind, report.at_fault, report.text);
  }

  std::atomic<bool> has_been_shrunk = false;

 private:
  // All groups fail before any is aborted, since an abort lets the program's threads go on.
  void fail_all_locked(ErrorKind kind, const std::vector<int>& at_fault, const std::string& text) {
    for (ForwardedGroup* group : groups_) {
      if (!group->communicator().failure()) group->communicator().fail(kind, at_fault, text);
    }
    for (ForwardedGroup* group : groups_) group->notice_failure();
  }

  std::mutex mutex_;
  std::vector<ForwardedGroup*> groups_;
};

std::shared_ptr<DeviceWatch> DeviceWatch::make(const detail::Communicator& root) {
  // A program that has caught an error, and now starts anew, has dealt with the failure.
  if (take_whether_failure_was_raised()) detail::allow_success();
  report_before_termination();
  const std::shared_ptr<DeviceWatch> watch(new DeviceWatch(root));
  auto& all = per_process<AllDeviceWatches>();
  const std::scoped_lock lock(all.mutex);
  std::erase_if(all.watches, [](const auto& weak) { return weak.expired(); });
  all.watches.push_back(watch);
  return watch;
}

DeviceWatch::DeviceWatch(const detail::Communicator& root) : groups_(std::make_shared<Groups>()) {
  GroupOptions group_options = root.options();
  group_options.name = "device checks";
  auto own_group = root.subgroup(detail::iota(root.size()), std::move(group_options));
  const auto ranks_with_kernel =
      start_sum(*own_group, "kernel", detail::Settings::read().cuda_kernels ? 1 : 0)();
  if (ranks_with_kernel > 0) {
    kernel_setting_ = std::cmp_equal(ranks_with_kernel, root.size()) ? KernelSetting::kOnAll
                                                                     : KernelSetting::kOnSome;
  }
  Watcher::Options options = {.rank = root.global_ranks()[root.rank()],
                              .name = "checking its calls on the device",
                              .is_quiet_until_used = true};
  options.join = [own_group](const auto& /*cancelled*/) { return own_group; };
  options.on_tick = [ends = ends_, groups = groups_] {
    ends->poll();
    groups->poll();
  };
  // The group at fault may have been destroyed by now, so the exit status is settled here too.
  options.on_fatal_report = [groups = groups_](const detail::watch::Report& report) {
    if (!groups->has_been_shrunk.load()) forbid_success_after(report.text);
    groups->fail_all(report);
  };
  watcher_ = std::make_shared<Watcher>(std::move(options));
  ends_->set_log(watcher_->log());
}

void DeviceWatch::finish_all(bool has_succeeded) {
  std::unique_lock lock(per_process<AllDeviceWatches>().mutex);
  const auto watches = per_process<AllDeviceWatches>().watches;
  lock.unlock();
  for (const auto& weak : watches) {
    const auto watch = weak.lock();
    if (!watch) continue;
    if (has_succeeded) let_devices_finish(watch->groups_->parts());
    watch->finish();
    watch->groups_->close();
  }
}

std::shared_ptr<Watcher> DeviceWatch::watcher() {
  const std::scoped_lock lock(mutex_);
  return watcher_;
}

void DeviceWatch::finish() {
  if (const auto running = watcher()) running->leave();
  groups_->poll();
}

// The groups take note of their failures first, so that none forbids success afterwards.
void DeviceWatch::note_recovery() {
  groups_->has_been_shrunk.store(true);
  groups_->poll();
  detail::allow_success();
}

void DeviceWatch::add(ForwardedGroup& group) { groups_->add(group); }

void DeviceWatch::remove(ForwardedGroup& group) {
  if (fork_.in_child()) return;
  if (groups_->is_only(group)) {
    finish();
    ends_->drop_works();
    std::unique_lock lock(mutex_);
    const auto ended = std::move(watcher_);  // Its destructor may block, and runs without the lock.
    lock.unlock();
  }
  groups_->remove(group);
}

std::function<void()> DeviceWatch::compare_calls(const std::shared_ptr<ForwardedGroup>& group) {
  std::vector<int> ranks = group->communicator().global_ranks();
  std::ranges::sort(ranks);
  return
      [group, watcher = std::weak_ptr(watcher()),
       wait_for_sum = start_sum(group->communicator(), "checksum", ends_->log().checksum(ranks))] {
        const std::uint64_t sum = wait_for_sum();
        // A difference stays in all later sums, so the watcher is awaited only when the sum
        // changes.
        if (sum != group->last_checksum.exchange(sum) && sum != 0) {
          if (const auto running = watcher.lock()) running->await_verdict();
        }
        group->check();
      };
}

}  // namespace stretto::adapter
