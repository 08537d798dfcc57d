#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "call/call.h"
#include "group/group_state.h"
#include "transport/net/buffer_pool.h"
#include "transport/tuning.h"

namespace stretto::detail {

// The small Calls of a coalesced call, packed into one, so that they share their messages.
class FusedCalls {
 public:
  // How many of the upcoming Calls to fuse with the first. Ranks that made the same calls agree.
  static std::size_t count_followers(const Call& first, std::span<const Call> upcoming,
                                     const GroupState& group, const Tuning& tuning);

  // Packs the inputs.
  FusedCalls(const Call& first, std::span<const Call> followers, int size, const BufferPool& pool);

  const Call& call() const { return fused_; }
  // The same on two ranks only if each of their Calls has the same signature and count.
  std::uint64_t hash() const { return hash_; }
  void unpack_outputs() const;

 private:
  std::vector<const Call*> calls_;
  int size_;
  std::uint64_t hash_ = 0;
  NetBuffer in_;
  NetBuffer out_;
  Call fused_;
};

}  // namespace stretto::detail
