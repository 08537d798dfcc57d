#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "cuda/device.h"

namespace stretto::detail::cuda {

struct KernelLimits {
  std::size_t lane_bytes = std::size_t{64} << 10;
  std::size_t bytes_per_block = kBlockThreads * sizeof(Vector);
  std::size_t one_shot_bytes = std::size_t{256} << 10;  // Two ranks never gain from two-shot.
};

// The host's side of the all-reduce kernel, for one group: the memory that its ranks share, and the
// launches that use it.
class STRETTO_API AllReduceKernel {
 public:
  static constexpr std::size_t kMaxBytes = std::size_t{8} << 20;
  // Two launches on the same buffers must never overlap. A graph's replay is ordered against no
  // other launch, so graphs have their own.
  enum class Buffers : std::uint8_t { kEager, kGraphs };

  // Why the kernel cannot sum such a tensor, or nothing. It is the same on every rank.
  static std::string obstacle_to(DType dtype, std::size_t count);

  // It is collective, and throws only if the group fails. The group must outlive this object.
  AllReduceKernel(Communicator& group, const std::function<std::shared_ptr<Device>()>& open_device,
                  const KernelLimits& limits = {});

  // Why the kernel cannot serve this group, or nothing. It is the same on every rank. The methods
  // below may be called only if there is no obstacle.
  const std::string& obstacle() const { return obstacle_; }
  Device& device() const { return *device_; }

  void launch(const Call& call, Buffers buffers, StreamHandle stream) const;
  // Any thread may call these two. `error` says why a launch has given up, in words that go after
  // this rank's name. After an error or an abort, a launch that has to wait for a peer writes NaNs
  // and returns.
  std::optional<Error> error() const;
  void abort() const;

 private:
  void share_buffers(const std::function<std::shared_ptr<Device>()>& open_device);
  // Runs `step` on every rank, and returns false if it has thrown on any.
  bool on_all_ranks(const std::function<void()>& step);

  Communicator& group_;
  KernelLimits limits_;
  std::string obstacle_;
  std::shared_ptr<Device> device_;
  std::array<std::vector<std::shared_ptr<void>>, 2> regions_;  // By Buffers, and then by rank.
  std::uint64_t* status_ = nullptr;
};

}  // namespace stretto::detail::cuda
