#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "base/system.h"
#include "comm/communicator.h"
#include "torch/call_ends.h"
#include "torch/forwarded_group.h"
#include "watch/watcher.h"

namespace stretto::adapter {

// Owns the Watcher of the forwarded calls of a group, and of all groups that are made from it. Each
// of those announces its calls through an Observer, and CallEnds reports when they have ended.
//
// Aborted work leaves undefined data on a stream, from where it gets into other groups' calls. So a
// failure on the device fails all of these groups, unless it is the program's own call of `abort`.
class DeviceWatch {
 public:
  // Blocks until all of the group's ranks have come.
  static std::shared_ptr<DeviceWatch> make(const detail::Communicator& root);
  // For the process's exit: has the last calls of every DeviceWatch compared. A program that has
  // succeeded first lets its device finish.
  static void finish_all(bool has_succeeded);

  const std::shared_ptr<CallEnds>& ends() const { return ends_; }
  // How many of the ranks have set STRETTO_CUDA_KERNELS.
  enum class KernelSetting : std::uint8_t { kOnNone, kOnSome, kOnAll };
  KernelSetting kernel_setting() const { return kernel_setting_; }

  // The program has shrunk one of the groups, so it may exit with 0 in spite of the failure.
  void note_recovery();

  // A group must be removed before it is destroyed. Removing the last one has the last calls
  // compared, and ends the watcher.
  void add(ForwardedGroup& group);
  void remove(ForwardedGroup& group);

  // For a barrier, so that a program which has passed one can trust its results. All of the group's
  // ranks call it, and it does not block. The function that it returns does, and throws if the
  // ranks have made different calls in any of their groups.
  //
  // The ranks add up their CallLog::checksum, which takes microseconds. Only if the sum is not zero
  // do they wait for the watcher, since a rank may merely have yet to issue its part of a call.
  std::function<void()> compare_calls(const std::shared_ptr<ForwardedGroup>& group);

 private:
  class Groups;

  explicit DeviceWatch(const detail::Communicator& root);
  std::shared_ptr<detail::watch::Watcher> watcher();
  void finish();

  std::shared_ptr<CallEnds> ends_ = std::make_shared<CallEnds>();
  std::shared_ptr<Groups> groups_;  // The watcher's thread may outlive this object.
  KernelSetting kernel_setting_ = KernelSetting::kOnNone;
  detail::ForkGuard fork_;
  std::mutex mutex_;
  std::shared_ptr<detail::watch::Watcher> watcher_;
};

}  // namespace stretto::adapter
