#pragma once

#include <condition_variable>
#include <list>
#include <thread>

#include "comm/communicator.h"
#include "cuda/device.h"

namespace stretto::detail::cuda {

// The tags of a device group's own messages on its header group. A call's header has tag 0.
enum OwnTag : std::uint8_t { kIdTag = 1, kAnswerTag, kProbeTag };

// Calls that are under way.
struct InflightOp {
  // With no event, nothing of it is on the device.
  void note_launch(Device::Event its_end) {
    const std::scoped_lock lock(mutex);
    launched = true;
    end = std::move(its_end);
  }

  std::string text;              // For messages.
  std::shared_ptr<Task> header;  // Done when all ranks have posted theirs; a send's at once.
  std::atomic<std::uint64_t> entry = 0;
  std::atomic<bool> completed = false;
  std::optional<Clock::time_point> agreed_at;
  bool is_send = false;
  bool captured = false;  // Into a graph, so that it does not run now.

  std::mutex mutex;
  bool launched = false;
  Device::Event end;
  std::shared_ptr<const void> owner;
};

// A thread that follows a device group's ops in flight. It records their ends, turns a kernel's or
// NCCL's trouble into the group's failure, and that failure into an abort on the device.
class Watchdog {
 public:
  Watchdog(Communicator& control_group, std::shared_ptr<Device> device);
  ~Watchdog() { stop(); }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  void add(std::shared_ptr<InflightOp> op_in_flight);
  std::shared_ptr<NcclGroup> adopt(std::shared_ptr<NcclGroup> group);
  std::uint64_t* status_word();

  // Lets go of the owners of ops in flight that have landed. Only the program's threads call it.
  void sweep();
  bool is_idle();
  // Waits for the work that all ranks have issued, replays of graphs included. Work that some rank
  // has not issued gets a moment. `check` may throw.
  void drain(const std::function<void()>& check);
  void stop();
  // The group's failure, after this one if it has none yet.
  Error fail(const Error& cause);

 private:
  void run();
  void look(const std::vector<std::shared_ptr<InflightOp>>& ops_in_flight, bool failed);
  void check_kernels() const;
  void keep_probe(bool wanted);
  void abort_device();

  Communicator& control_group_;
  std::shared_ptr<Device> device_;
  std::atomic<std::uint64_t*> status_ = nullptr;
  std::atomic<bool> has_graphs_ = false;
  std::shared_ptr<Task> probe_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<InflightOp>> ops_in_flight_;
  std::vector<std::shared_ptr<NcclGroup>> nccl_groups_;
  bool stopping_ = false;
  bool dozing_ = false;
  std::once_flag stopped_;
  std::thread thread_;
};

}  // namespace stretto::detail::cuda
