#pragma once

// What the host and the all-reduce kernel share. Plain data, for either side.

#include <cstddef>
#include <cstdint>

namespace stretto::detail::cuda {

inline constexpr int kMaxPeers = 8;
inline constexpr int kMaxBlocks = 16;
inline constexpr int kBlockThreads = 512;

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call std::array's methods.
struct alignas(16) Vector {
  std::uint32_t words[4];
};

// A rank's device memory for one of AllReduceKernel::Buffers, which its peers map. It starts as
// zeros. The blocks' staging buffers, or lanes, follow this struct.
struct alignas(256) Region {
  static constexpr std::uint64_t kDead = ~std::uint64_t{0};

  static constexpr std::size_t bytes(std::size_t lane_vectors) {
    return sizeof(Region) + std::size_t{2} * kMaxBlocks * lane_vectors * sizeof(Vector);
  }

  std::uint64_t flags[kMaxBlocks][kMaxPeers];      // Each peer writes its latest signal here.
  std::uint64_t claims[2][kMaxBlocks][kMaxPeers];  // Each peer writes its count and dtype here.
  std::uint64_t epochs[kMaxBlocks];
};

// The low byte of a group's status word, in host memory. The next byte is a peer's rank.
enum class Status : std::uint8_t { kFine, kAborted, kTimedOut, kMismatch };

enum class Element : std::uint8_t { kFloat32, kFloat16, kBFloat16 };

// It depends only on the call's own arguments, and holds no round number, so a graph can replay it.
struct AllReduceArgs {
  Region* regions[kMaxPeers];
  const std::byte* in;
  const std::byte* residual;
  std::byte* out;
  std::uint64_t* status;
  std::uint64_t count;
  std::uint64_t timeout_nanoseconds;
  std::uint32_t lane_vectors;
  std::int32_t rank;
  std::int32_t size;
  Element element;
  bool two_shot;
};
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace stretto::detail::cuda
