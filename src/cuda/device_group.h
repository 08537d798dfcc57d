#pragma once

#include <memory>
#include <span>

#include "comm/communicator.h"
#include "cuda/device.h"

namespace stretto::detail::cuda {

// The calls of one `issue`. Any thread may use it.
class STRETTO_API DeviceWork {
 public:
  virtual ~DeviceWork() = default;
  // Has `stream` wait for the calls, and throws the group's error if there is one. The host waits
  // only for a first send or receive between two ranks, until they are connected.
  virtual void order(StreamHandle stream) = 0;
  // Then lets go of the owner: whatever reuses that memory on this stream comes after the calls.
  virtual void wait(StreamHandle stream) = 0;
  // Whether the device has finished them, or the group has failed.
  virtual bool is_done() = 0;
  // What `wait` would throw.
  virtual std::optional<Error> failure() const = 0;
  // Only the kernels add a residual.
  virtual bool added_residual() const = 0;
};

struct DeviceLimits {
  std::size_t lane_bytes = std::size_t{64} << 10;
  std::size_t bytes_per_block = kBlockThreads * sizeof(Vector);
  std::size_t one_shot_bytes = std::size_t{256} << 10;  // Two ranks never gain from two-shot.
  std::size_t kernel_bytes = std::size_t{8} << 20;
};

// A group's calls on device memory. Ranks issue its collectives in one order.
class STRETTO_API DeviceGroup {
 public:
  // `headers` has the same ranks, and serves nothing else: each call posts its header there, so its
  // mismatches, timeouts and dead ranks are named like any others, and fail this group.
  static std::shared_ptr<DeviceGroup> make(std::shared_ptr<Communicator> control_group,
                                           std::shared_ptr<Device> device,
                                           const DeviceLimits& limits = {});
  virtual ~DeviceGroup() = default;

  // Blocking calls run on `current`. Others run after what is on it now, on a stream that belongs
  // to the calling thread's stretto::Stream, and keep `owner` until they are waited for or done.
  // The calls are valid, and are collectives or one transfer.
  virtual std::shared_ptr<DeviceWork> issue(std::span<const Call> calls, StreamHandle current,
                                            bool async, std::shared_ptr<const void> owner) = 0;
  // Waits until the device has finished all calls, or the group has failed. A receive that has no
  // send gets only a moment.
  virtual void flush() = 0;
};

}  // namespace stretto::detail::cuda
