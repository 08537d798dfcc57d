#pragma once

#include <vector>

#include "cuda/device_group.h"
#include "cuda/watchdog.h"

namespace stretto::detail::cuda {

// A set of regions on all ranks, and the launches that use them. Two of those must never
// overlap.
class PeerBuffers {
 public:
  // The same on every rank.
  static bool could_serve(const Call& call, int size, const DeviceLimits& limits);

  // Collective. They are usable if all ranks share a host, want the kernels, and reach each other.
  PeerBuffers(Communicator& control_group, Device& device, Watchdog& watchdog,
              const DeviceLimits& limits);

  bool usable() const { return !mapped_.empty(); }
  void launch(const Call& call, StreamHandle stream) const;

 private:
  Communicator& control_group_;
  Device& device_;
  DeviceLimits limits_;
  std::vector<std::shared_ptr<void>> mapped_;
  AllReduceArgs args_{};
};

}  // namespace stretto::detail::cuda
